// The form: which controls the chosen model has, and the request that they hold.
//
// A request is { prompt, options, compare, images, mask, draws, isVideo, asJob }. `options` have the Python client's
// names, and the seed is a string, since it has 64 bits. `compare` names a second step cache or "fast", or is empty.
import { attachedImages, setAttached, setTakesMask } from "./attachments.js";
import { $, make, setText } from "./dom.js";
import { changesPictures, does, findModel, gateway, isDrawing, makesVideos, mayHave } from "./gateway.js";
import { paintedMask, restoreMask } from "./mask.js";

const MAX_SEED = 2n ** 64n - 1n;

export const chosenModel = () => findModel($("model").value);
const optionNames = () => ["mode", "size", "preset", "solver", "cache_backend", ...gateway.numbers.map(({ name }) => name)];

// The list of models gives the stages' ids and not their kinds, so a stage with another id gets the benefit of the
// doubt. GLM-Image's AR stage writes image tokens, and no text.
function writesText(model) {
  if (!isDrawing(model)) return true;
  const hasWriter = (model.replicas ?? []).some(({ stage }) => !["encoder", "dit", "vae"].includes(stage));
  return hasWriter && model.pipeline !== "glm_image";
}

const backendsOf = (model) => gateway.backends.filter((name) => name === "none" || mayHave(model, name));
const isCalibrated = (model, name) => (model.calibrated ?? []).includes(name);
const solversOf = (model) => (model.solvers ?? []).filter((name) => name !== "fitted" || isCalibrated(model, name));

// For each control, whether the model has a use for it.
function controlsOf(model) {
  const draws = isDrawing(model);
  const prompted = !does(model, "unconditional");
  const hasCaches = draws && backendsOf(model).length > 1;
  const controls = {
    prompt: prompted,
    cache_backend: hasCaches,
    compare: hasCaches || isCalibrated(model, "fast"),
    preset: isCalibrated(model, "fast"),
    solver: solversOf(model).length > 1,
    adapters: Boolean(model.adapters?.length),
    "as-job": Boolean(gateway.has_jobs),
    mode: draws && writesText(model),
    size: draws && model.limits.sizes?.length !== 1,
  };
  for (const { name, group } of gateway.numbers) {
    controls[name] = group === "image" ? draws && (prompted || name === "steps") : writesText(model);
  }
  return { ...controls, strength: does(model, "redraw", "inpaint"), frames: makesVideos(model), fps: makesVideos(model) };
}

function numberControl({ name, label, help, range: [min, max], whole }) {
  const control = make("label", { textContent: `${label} ` });
  const step = whole ? 1 : "any";
  control.append(make("input", { id: name, type: "number", min, max, step, title: help, placeholder: "default" }));
  return control;
}

// Leaves a list alone when it is unchanged, since the user may have it open, and keeps the choice otherwise.
function setChoices(list, values) {
  const present = [...list.options].filter((option) => option.value);
  if (JSON.stringify(present.map((option) => option.value)) === JSON.stringify(values)) return;
  const chosen = present.filter(({ selected }) => selected).map(({ value }) => value);
  for (const option of present) option.remove();
  list.append(...values.map((value) => new Option(value, value, false, chosen.includes(value))));
}

export function fitForm() {
  setChoices($("model"), gateway.models.map(({ alias }) => alias));
  const model = chosenModel();
  const controls = controlsOf(model);
  const presets = controls.preset ? ["fast"] : [];
  const choices = { cache_backend: backendsOf(model), compare: [...backendsOf(model), ...presets] };
  Object.assign(choices, { preset: [...presets, "none"], solver: solversOf(model), adapters: model.adapters });
  for (const [id, values] of Object.entries(choices)) {
    if (controls[id]) setChoices($(id), values); // a hidden one keeps the user's choice for the next model
  }
  $("options").append(...gateway.numbers.filter(({ name }) => !$(name)).map(numberControl));
  setChoices($("sizes"), model.limits.sizes ?? []);
  for (const [id, isUsed] of Object.entries(controls)) {
    $(id).disabled = !isUsed;
    $(id).parentElement.hidden = !isUsed;
  }
  $("attaching").hidden = $("attached").hidden = !(changesPictures(model) || does(model, "describe", "animate"));
  setTakesMask(does(model, "inpaint"));
  document.body.classList.toggle("can-edit", gateway.models.some(changesPictures));
  $("examples").hidden = $("prompt").disabled;
  const invitation = $("prompt").disabled
    ? "This model takes no prompt. Press Generate."
    : "Type a prompt, or try one of these.";
  setText($("invitation"), invitation);
}

export async function readForm() {
  const valueOf = (id) => ($(id).disabled ? "" : $(id).value);
  const seed = BigInt($("seed").value.trim() || Math.floor(Math.random() * 1e6));
  const options = { model: $("model").value, seed: String(seed) };
  for (const name of optionNames()) {
    const value = valueOf(name).trim();
    if (value) options[name] = $(name).type === "number" ? Number(value) : value;
  }
  const adapters = $("adapters").disabled ? [] : [...$("adapters").selectedOptions].map(({ value }) => value);
  if (adapters.length) options.adapters = adapters;
  const images = attachedImages();
  if (!images.length) delete options.strength;
  const model = chosenModel();
  const kind = { draws: isDrawing(model), isVideo: makesVideos(model), asJob: gateway.has_jobs && $("as-job").checked };
  return { prompt: valueOf("prompt"), options, compare: valueOf("compare"), images, ...kind, mask: await paintedMask() };
}

export function chooseModel(alias) {
  if (!findModel(alias)) return;
  $("model").value = alias;
  $("model").dispatchEvent(new Event("change"));
}

export function fillForm({ prompt, options, compare, images, mask }) {
  chooseModel(options.model);
  $("prompt").value = prompt;
  $("compare").value = compare;
  for (const name of ["seed", ...optionNames()]) $(name).value = options[name] ?? "";
  for (const option of $("adapters").options) option.selected = options.adapters?.includes(option.value) ?? false;
  checkSeed();
  setAttached(images);
  restoreMask(mask);
}

// Marks the control that an error names, and no other.
export function markInvalid(name) {
  for (const control of $("form").elements) {
    if (name && control.id === name) control.setAttribute("aria-invalid", "true");
    else control.removeAttribute("aria-invalid");
  }
}

function checkSeed() {
  const seed = $("seed").value.trim();
  const isValid = /^\d*$/.test(seed) && BigInt(seed) <= MAX_SEED;
  $("seed").setCustomValidity(isValid ? "" : `A seed is a whole number from 0 to ${MAX_SEED}.`);
}

$("seed").oninput = checkSeed;
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
};
