// Paints the part of the one attached picture that is to be drawn again.
import { $ } from "./dom.js";

const canvas = $("mask-canvas");
const ink = canvas.getContext("2d");
let picture = null; // the file that the strokes are for
let mask = null; // a PNG with the picture's size, white where it is painted
let saving = Promise.resolve();

export async function paintedMask() {
  await saving;
  return $("masking").hidden ? null : mask;
}

// `file` is the picture that could have a mask, or null. Another picture drops the strokes.
export function offerMask(file) {
  $("masking").hidden = !file;
  if (!file || file === picture) return;
  picture = file;
  mask = null;
  $("painter").hidden = true;
}

async function openPainter() {
  const bitmap = await createImageBitmap(picture).catch(() => null); // upright, as the gateway reads it
  $("mask-problem").textContent = bitmap ? "" : "This browser cannot show that picture, so it cannot be painted on.";
  if (!bitmap) return;
  for (const own of [canvas, $("mask-picture")]) Object.assign(own, { width: bitmap.width, height: bitmap.height });
  $("mask-picture").getContext("2d").drawImage(bitmap, 0, 0);
  $("painter").hidden = false;
}

export async function restoreMask(file) {
  mask = file ?? null;
  $("painter").hidden = true;
  if (!file || !picture) return;
  await openPainter();
  ink.drawImage(await createImageBitmap(file), 0, 0);
}

function stroke(event) {
  const box = canvas.getBoundingClientRect();
  const scale = canvas.width / box.width;
  const point = [(event.clientX - box.left) * scale, (event.clientY - box.top) * scale];
  Object.assign(ink, { strokeStyle: "white", lineCap: "round", lineWidth: $("brush").value * scale });
  ink.lineTo(...point);
  ink.lineTo(point[0] + 0.01, point[1]); // so that a click leaves a dot
  ink.stroke();
  ink.beginPath();
  ink.moveTo(...point);
}

async function save() {
  const flat = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d", { alpha: false });
  flat.fillRect(0, 0, canvas.width, canvas.height);
  flat.drawImage(canvas, 0, 0);
  mask = new File([await flat.canvas.convertToBlob()], "mask.png", { type: "image/png" });
}

canvas.onpointerdown = (event) => {
  canvas.setPointerCapture(event.pointerId);
  ink.beginPath();
  stroke(event);
};
canvas.onpointermove = (event) => canvas.hasPointerCapture(event.pointerId) && stroke(event);
canvas.onlostpointercapture = () => (saving = save());
$("paint").onclick = () => $("painter").hidden && openPainter();
$("clear-mask").onclick = () => restoreMask(null);
