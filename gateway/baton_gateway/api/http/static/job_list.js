// The key's jobs, from the gateway. So a job can be found again from any tab, and after this one has closed.
import { $, fromTemplate, setProblem, setText } from "./dom.js";
import { cancelJob, findModel, gateway, isDrawing, listJobs, makesVideos } from "./gateway.js";

const POLL_MS = 2000;
const SHOWN_OPTIONS = ["model", "seed", "size", "steps", "guidance", "frames", "fps", "solver", "preset", "cache_backend"];

const stateOf = (job) => job.state.replace("JOB_STATE_", "").toLowerCase();

// The gateway lists a job without its pictures and some of its options, so such a request cannot be repeated.
function requestOf({ request }) {
  const options = Object.fromEntries(Object.entries(request).filter(([name]) => SHOWN_OPTIONS.includes(name)));
  const model = findModel(request.model);
  const kind = { draws: !model || isDrawing(model), isVideo: makesVideos(model) };
  return { prompt: request.prompt ?? "", options, compare: "", images: [], ...kind, isPartial: true };
}

function show(jobs, open) {
  const list = $("job-entries");
  for (const item of [...list.children]) {
    if (!jobs.some(({ id }) => id === item.dataset.id)) item.remove();
  }
  jobs.forEach((job, index) => {
    let item = list.children[index] ?? null;
    if (item?.dataset.id !== job.id) item = list.insertBefore(fromTemplate("job"), item);
    const { step = 0, total } = job.progress ?? {};
    const state = stateOf(job);
    const progress = state === "running" && total && `step ${step} of ${total}`;
    item.dataset.id = job.id;
    setText(item.querySelector(".prompt"), job.request.prompt ?? job.id);
    setText(item.querySelector(".facts"), [state, progress, job.model].filter(Boolean).join(" · "));
    item.querySelector(".open").onclick = () => open(requestOf(job), job.id);
    item.querySelector(".stop").hidden = state !== "queued" && state !== "running";
    item.querySelector(".stop").onclick = () => cancelJob(job.id).catch(({ message }) => setProblem(message));
  });
  $("jobs").hidden = !jobs.length;
}

// `open` takes a request and its job's id.
export async function keepListingJobs(open) {
  if (gateway.has_jobs && !document.hidden && $("unlock").hidden) {
    await listJobs().then((jobs) => show(jobs, open), () => {}); // the connection's banner says what is wrong
  }
  setTimeout(keepListingJobs, gateway.models.length ? POLL_MS : POLL_MS / 10, open);
}
