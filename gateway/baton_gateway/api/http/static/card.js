// A run on the page: its picture, its text, its timeline and its figures. Also the verdict on a comparison.

import { fromTemplate, make, setText, showFile } from "./dom.js";

const TINY_PIXELS = 256; // a narrower picture is enlarged without smoothing

const duration = (seconds) => (seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(2)} s`);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const tenths = (number) => Math.round(10 * number) / 10;
const cacheName = ({ backend }) => (backend === "none" ? "No step cache" : backend ?? "Server's default");
const titleOf = (run) => (run.options.preset === "fast" ? "The fast preset" : cacheName(run));
const sizeOf = ({ picture }) => `${picture.width}×${picture.height}`;

export class Card {
  element = fromTemplate("run");
  #shownFile = null;

  constructor(request, run) {
    this.request = request;
    this.run = run;
    this.find(".prompt").textContent = this.find(".prompt").title = request.prompt;
    this.find(".frame").hidden = !request.draws;
  }

  find(selector) {
    return this.element.querySelector(selector);
  }

  // `span` is the seconds that the timeline's whole width stands for.
  draw(span) {
    const { request, run } = this;
    setText(this.find("h2"), request.draws ? titleOf(run) : "Answer");
    setText(this.find(".notices"), run.notices.join("\n"));
    setText(this.find(".facts"), run.summary ? factsOf(run) : run.phases.length ? "" : "Waiting for its turn");
    this.find(".timeline").replaceChildren(...phaseRows(run.phases, span), ...stepRow(run.steps));
    this.#drawTexts();
    if (run.picture && run.picture.file !== this.#shownFile) this.#drawPicture(run.picture);
  }

  #drawTexts() {
    const box = this.find(".text");
    const length = box.textContent.length;
    this.run.texts.forEach(({ part, text }, index) => {
      const paragraph = box.children[index] ?? box.appendChild(make("p"));
      paragraph.dataset.part = part;
      setText(paragraph, text);
    });
    if (box.textContent.length > length) box.scrollTop = box.scrollHeight;
  }

  #drawPicture({ file, width, height, step }) {
    const img = this.find(file.type.startsWith("video/") ? "video" : "img");
    showFile(img, (this.#shownFile = file));
    img.alt = step ? `A preview after step ${step}` : this.request.prompt || "The picture";
    img.classList.toggle("tiny", width < TINY_PIXELS);
    img.style.setProperty("--ratio", width / height);
    img.style.aspectRatio = `${width} / ${height}`;
    if (this.run.summary) Object.assign(this.find(".save"), { href: img.src, download: file.name, hidden: false });
  }

  // What is left of a run that did not finish: its text so far, and the reason. A preview would pass for a result.
  fail(title, message) {
    this.find("h2").textContent = title;
    this.find(".error").textContent = message;
    this.find(".facts").textContent = `seed ${this.run.options.seed}`;
    this.find(".frame").hidden = this.find(".timeline").hidden = true;
  }
}

// Compared runs share one scale of time.
export function drawCards(cards) {
  const span = Math.max(1e-3, ...cards.map(({ run }) => sum(run.phases.map(({ seconds }) => seconds))));
  for (const card of cards) card.draw(span);
}

function factsOf(run) {
  const { summary, steps, options } = run;
  const work = run.picture ? [stepsComputed(steps), sizeOf(run)] : [`${summary.tokens} tokens`];
  return [duration(summary.seconds), ...work, `seed ${options.seed}`].join(" · ");
}

// A step that ran some of the blocks counts as that share of a step, both here and in the count of skipped steps.
function stepsComputed({ total, shares }) {
  const counts = `${tenths(sum(shares))} of ${total} steps computed`;
  return shares.some((share) => share > 0 && share < 1) ? `${counts}, with parts of steps added up` : counts;
}

function phaseRows(phases, span) {
  let start = 0;
  return phases.flatMap(({ label, colour, seconds }) => {
    const track = make("div", { className: "track" });
    Object.assign(track.appendChild(make("div")).style, {
      marginLeft: `${(100 * start) / span}%`,
      width: `${(100 * seconds) / span}%`,
      background: `var(--${colour})`,
    });
    start += seconds;
    return timelineRow(label, track, duration(seconds));
  });
}

function stepRow({ ended, total, shares }) {
  if (!total) return [];
  const cells = shares?.length ?? total;
  const strip = make("div", { className: cells > 100 ? "steps many" : "steps" });
  for (let step = 0; step < cells; step++) {
    const cell = strip.appendChild(make("i", { className: step < ended ? "ended" : "" }));
    if (!shares) continue;
    cell.style.setProperty("--share", `${100 * shares[step]}%`);
    cell.classList.toggle("skipped", shares[step] < 1);
    cell.title = `Step ${step + 1}: ${Math.round(100 * shares[step])}% computed`;
  }
  const note = shares ? `${tenths(total - tenths(sum(shares)))} skipped` : `${ended} of ${total}`;
  strip.setAttribute("role", "img");
  strip.setAttribute("aria-label", `Denoise steps: ${note}`);
  return timelineRow("Steps", strip, note);
}

function timelineRow(label, bar, note) {
  return [make("span", { textContent: label }), bar, make("span", { className: "seconds", textContent: note })];
}

async function pixelsOf({ picture: { file, width, height } }) {
  const canvas = new OffscreenCanvas(width, height).getContext("2d");
  canvas.drawImage(await createImageBitmap(file), 0, 0);
  return canvas.getImageData(0, 0, width, height).data;
}

export async function verdictOn(first, second) {
  const denoising = (run) => run.phases.findLast(({ label }) => label === "Denoise").seconds;
  const [fast, slow] = [first, second].sort((one, other) => denoising(one) - denoising(other));
  const speed = `${titleOf(fast)} denoised ${(denoising(slow) / denoising(fast)).toFixed(1)} times as fast.`;
  if (sizeOf(first) !== sizeOf(second) || first.picture.file.type.startsWith("video/")) return speed;
  const [one, other] = [await pixelsOf(first), await pixelsOf(second)];
  const squares = one.reduce((total, level, i) => total + (level - other[i]) ** 2, 0);
  if (!squares) return `${speed} The pictures are the same.`;
  const meanSquare = squares / (0.75 * one.length); // alpha is equal, and does not count
  return `${speed} The pictures agree to ${(10 * Math.log10(255 ** 2 / meanSquare)).toFixed(0)} dB (PSNR).`;
}
