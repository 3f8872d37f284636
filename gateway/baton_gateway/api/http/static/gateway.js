// The gateway's routes for this page. A failure is an Error with a sentence for the user.

// What /playground/models said last.
export const gateway = { models: [], backends: [], numbers: [] };

export const storedKey = () => sessionStorage.getItem("key") ?? "";
export const findModel = (alias) => gateway.models.find((model) => model.alias === alias);
export const does = (model, ...tasks) => tasks.some((task) => model?.tasks?.includes(task));
export const isDrawing = (model) => model.limits.steps > 0;
export const changesPictures = (model) => does(model, "edit", "redraw", "inpaint");
export const makesVideos = (model) => does(model, "video", "animate");
// The workers report the features, so none is ruled out until they have answered.
export const mayHave = (model, feature) => !model?.ready || !model.identity || (model.features ?? []).includes(feature);

const UNREACHABLE = "The gateway cannot be reached. Check that the server is running.";
const LOST = "The connection closed before the result came. Check that the server is running.";
const LIST_TIMEOUT_MS = 15_000;

const failure = ({ message, param }) => Object.assign(new Error(message), { param });

async function call(path, key, options) {
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (response.ok) return response;
  if (response.status === 401) {
    const message = key ? "The gateway does not know that API key." : "This gateway needs an API key.";
    throw Object.assign(new Error(message), { needsKey: true });
  }
  const body = await response.json().catch(() => ({})); // a proxy's answer may be anything
  throw failure({ message: `The gateway answered ${response.status}.`, ...body.error });
}

export async function listModels(key) {
  const response = await call("playground/models", key, { signal: AbortSignal.timeout(LIST_TIMEOUT_MS) });
  const listed = await response.json().catch(() => {
    throw new Error(UNREACHABLE);
  });
  Object.assign(gateway, listed);
}

// A GenerateRequest as JSON, without its images. `options` have the Python client's names and values.
export function asMessage(prompt, options) {
  const mode = options.mode && `MODE_${options.mode.toUpperCase()}`;
  return { prompt, ...options, mode, adapters: options.adapters?.map((name) => ({ name })) };
}

const post = (path, message, signal) =>
  call(path, storedKey(), { method: "POST", body: JSON.stringify(message), signal });

export const submitJob = async (message) => (await (await post("playground/jobs", message)).json()).id;
export const listJobs = async () => (await (await call("playground/jobs", storedKey())).json()).jobs;
export const cancelJob = (id) => post(`v1/jobs/${id}/cancel`, {});
export const watchJob = (id, signal) => eventsOf(call(`playground/jobs/${id}`, storedKey(), { signal }));
export const generate = (message, signal) => eventsOf(post("playground/generate", message, signal));

// Yields each GenerateResponse, up to `done`.
async function* eventsOf(answer) {
  const response = await answer;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const piece = await reader.read().catch(() => ({ done: true }));
    if (piece.done) throw new Error(LOST);
    const frames = (rest + piece.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames.filter((frame) => frame.startsWith("data: "))) {
      const event = JSON.parse(frame.slice("data: ".length));
      if (event.error) throw failure(event.error);
      yield event;
      if (event.done) return;
    }
  }
}
