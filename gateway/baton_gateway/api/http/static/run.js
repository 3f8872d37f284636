// A run is one call of the gateway, as plain data that the history can store. A comparison has two.

import { base64Of } from "./dom.js";
import { asMessage, cancelJob, findModel, generate, mayHave, submitJob, watchJob } from "./gateway.js";

// Each preview costs a decode, which blurs a comparison of speeds.
const PREVIEWS = 8;
const PREVIEWS_COMPARED = 2;

export function runsOf({ options, compare }) {
  const { preset, solver, cache_backend, ...plain } = options; // the preset chooses these itself
  const other = compare === "fast" ? { ...plain, preset: "fast" } : { ...options, cache_backend: compare };
  const variants = compare ? [options, other] : [options];
  return variants.map((own) => ({
    options: own,
    backend: own.cache_backend, // once it is done, the one that ran
    notices: [],
    texts: [], // { part, text }
    picture: null, // { file, width, height }, and for a preview its `step`
    phases: [], // { label, colour, seconds }, by this page's clock until the gateway's own figures come
    steps: { ended: 0, total: 0, shares: null },
    summary: null, // once it is done: { seconds, tokens }
  }));
}

async function start(request, run, signal) {
  const message = asMessage(request.prompt, run.options);
  message.images = await Promise.all(request.images.map(async ({ file }) => ({ data: await base64Of(file) })));
  if (request.mask) message.mask = { data: await base64Of(request.mask) };
  if (request.asJob) {
    const id = await submitJob(message);
    const cancel = () => cancelJob(id).catch(() => {}); // the list of jobs shows one that goes on
    if (signal.aborted) cancel();
    else signal.addEventListener("abort", cancel);
    return watchJob(id, signal);
  }
  if (request.draws && mayHave(findModel(run.options.model), "previews")) {
    message.previews = request.compare ? PREVIEWS_COMPARED : PREVIEWS;
  }
  return generate(message, signal);
}

// Fills `run` from the gateway's events, and calls `changed` after each. With `jobId`, it only watches that job.
export async function execute(request, run, signal, changed, jobId) {
  const events = jobId ? watchJob(jobId, signal) : await start(request, run, signal);
  const advance = startPhases(run);
  changed();
  for await (const { notice, text, progress, preview, image, done } of events) {
    if (notice) run.notices.push(notice.message);
    if (text) {
      advance("AR", "ar");
      addText(run, text);
    }
    if (progress) {
      advance("Denoise", "denoise");
      Object.assign(run.steps, { ended: progress.step, total: progress.total });
    }
    if (preview || image) run.picture = pictureOf(preview ?? image);
    if (done) finish(request, run, done);
    changed();
  }
}

// Returns a function that gives the time since the last event to a phase. The time to the first event is the queue's.
function startPhases(run) {
  let since = performance.now();
  run.phases = [{ label: "Queue", colour: "queue", seconds: 0 }];
  return (label, colour) => {
    const now = performance.now();
    const isFirst = run.phases.length === 1;
    if (run.phases.at(-1).label !== label) run.phases.push({ label, colour, seconds: 0 });
    run.phases.at(isFirst ? 0 : -1).seconds += (now - since) / 1000;
    since = now;
  };
}

function addText(run, { text, part }) {
  if (!text) return;
  const name = part.replace("TEXT_PART_", "").toLowerCase();
  if (run.texts.at(-1)?.part !== name) run.texts.push({ part: name, text: "" });
  run.texts.at(-1).text += text;
}

function pictureOf({ data, mime_type, width, height, step }) {
  const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
  return { file: new Blob([bytes], { type: mime_type }), width, height, step };
}

function finish(request, run, { request_id, timings, steps, step_cache, usage }) {
  const stages = timings.stages.map(({ stage, run_s = 0 }) => ({
    label: stage === "ar" ? "AR" : stage,
    colour: "ar",
    seconds: run_s,
  }));
  if (request.draws) {
    const decoding = stages.at(-1).label === "vae" ? [stages.pop()] : [];
    const { seconds } = stages.pop();
    if (stages.length) stages.push({ label: "Hand-off", colour: "handoff", seconds: timings.handoff_s ?? 0 });
    stages.push({ label: "Denoise", colour: "denoise", seconds }, ...decoding);
    run.backend = step_cache?.backend ?? "none";
    const shares = step_cache?.computed ?? Array(Math.min(steps.total, Math.round(steps.computed))).fill(1);
    run.steps = { ended: steps.total, total: steps.total, shares }; // a fitted solver has fewer shares than steps
    const { file } = run.picture;
    run.picture.file = new File([file], fileName(request, run, request_id), { type: file.type });
  }
  run.phases = [{ label: "Queue", colour: "queue", seconds: timings.queue_s ?? 0 }, ...stages];
  run.summary = { seconds: timings.total_s, tokens: usage?.completion_tokens ?? 0 };
}

// The end of the request's id tells apart pictures that share the rest, such as two edits with one seed.
function fileName({ prompt }, { options, backend, picture }, requestId) {
  const wordsOf = (text) => text.toLowerCase().match(/[\p{L}\p{N}]{1,12}/gu) ?? [];
  const cache = backend === "none" ? [] : [backend];
  const id = wordsOf(requestId).join("").slice(-6);
  return `${["baton", ...wordsOf(prompt).slice(0, 5), options.seed, ...cache, id].join("-")}.${picture.file.type.split("/")[1]}`;
}
