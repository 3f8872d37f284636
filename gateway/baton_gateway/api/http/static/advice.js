// Advice for a prompt that was probably meant for another model, or for a picture. It goes by a few English phrases,
// so it never holds a request back.

import { setAttached } from "./attachments.js";
import { $ } from "./dom.js";
import { chooseModel } from "./form.js";
import { does, findModel, gateway } from "./gateway.js";

const POLITE = /^((please|now|then|and|(can|could|would|will) you)[\s,]+)+/;
const CHANGE =
  /^((make|turn|put|move|change|give|set) (it|this|that|them|him|her|the)|remove|replace|add|(the )?same)\b/;
const DRAWING = /^(draw|paint|sketch|(make|generate|create|show)( me)? an? (picture|image|photo|drawing))\b/;
const QUESTION =
  /^((what|who|where|which|why)(['’]?s| is| are| do| does| colou?r| kind)|how many|describe|tell me)\b/;
const ABOUT_PICTURE = /^(\S+\s+){1,4}(this|that|it|you see|(the|this) (picture|image|photo))\W*$/;

export function showAdvice(advice) {
  const { text = "", label = "", act = null } = advice ?? {};
  $("advice").querySelector("p").textContent = text;
  Object.assign($("advice").querySelector("button"), { textContent: label, onclick: act, hidden: !act });
}

// Returns { text, label, act } or null. `lastPicture` is the file of the picture that the user saw last, if any.
export function adviceFor(request, lastPicture) {
  const typed = request.prompt.trim().toLowerCase();
  const prompt = typed.replace(POLITE, "");
  const hasImages = request.images.length > 0;
  const model = findModel(request.options.model);
  const modelThat = (task) => (does(model, task) ? model : gateway.models.find((other) => does(other, task)));
  const last = lastPicture ? [{ file: lastPicture, onDisk: false }] : null;

  // A button that sends the prompt again, to a model with this task.
  function offer(text, task, images, label) {
    const alias = modelThat(task)?.alias;
    if (!alias) return { text: `${text} This gateway has no model for that.` };
    return images ? { text, label: label(alias), act: () => resend(request, alias, images) } : { text };
  }

  if (CHANGE.test(prompt) && (request.draws || hasImages)) {
    if (!request.draws) {
      const text = "This model answers in words, and does not change pictures.";
      return offer(text, "edit", request.images, (alias) => `Edit with “${alias}”`);
    }
    if (hasImages) return null;
    if (!modelThat("edit")) return { text: "This model draws a new picture each time, so describe the whole of it." };
    const text = "No image came with this prompt. To change a picture, press “Edit this” on it, or add an image.";
    return offer(text, "edit", last, () => "Change the last picture");
  }
  if (DRAWING.test(prompt)) {
    if (request.draws) return null;
    const task = hasImages ? "edit" : "image";
    const text = "This model answers in words, and does not draw.";
    return offer(text, task, request.images, (alias) => `Draw with “${alias}”`);
  }
  const isQuestion = QUESTION.test(prompt) || (typed.endsWith("?") && !POLITE.test(typed));
  if (!isQuestion) return null;
  if (!hasImages && ABOUT_PICTURE.test(prompt) && modelThat("describe")) {
    const text = `No image came with this question. Add one, and ask the model “${modelThat("describe").alias}”.`;
    return offer(text, "describe", last, () => "Ask about the last picture");
  }
  if (!request.draws) return null;
  const task = hasImages ? "describe" : "text";
  const text = "This model draws, and does not answer questions.";
  return offer(text, task, request.images, (alias) => `Ask the model “${alias}”`);
}

function resend({ prompt }, alias, images) {
  chooseModel(alias);
  setAttached(images);
  $("prompt").value = prompt;
  $("form").requestSubmit();
}
