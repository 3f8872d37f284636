// The form's input images. Each is { file, onDisk }, where `onDisk` says that the user has a file of that name.

import { $, make, setProblem, showFile } from "./dom.js";
import { offerMask } from "./mask.js";

const MAX_IMAGES = 16;
const MAX_IMAGE_MIB = 64;

let attached = [];
let takesMask = false;

// While the model takes no images they are out of sight, and they come back with a model that does.
export const attachedImages = () => ($("attaching").hidden ? [] : attached);

export function setTakesMask(value) {
  takesMask = value;
  offerMask(takesMask && attached.length === 1 ? attached[0].file : null);
}

export function setAttached(images) {
  attached = images;
  setTakesMask(takesMask);
  $("attached").replaceChildren(...images.map(thumbnail));
  $("prompt").placeholder = images.length ? "make it night, or: what is this?" : "a fox in the snow";
}

function thumbnail(image) {
  const button = make("button", { type: "button", title: `Remove ${image.file.name}` });
  button.setAttribute("aria-label", button.title);
  // The name stands in for a format that the gateway reads and the browser does not.
  showFile(button.appendChild(make("img", { alt: image.file.name })), image.file);
  button.onclick = () => {
    setAttached(attached.filter((other) => other !== image));
    $("attach").focus();
  };
  return button;
}

// The gateway knows which formats it reads, so only a file that is plainly something else is refused here.
function refusal(file) {
  if ($("attaching").hidden) return "This model takes no images.";
  if (!/^(image\/.*|application\/octet-stream|)$/.test(file.type)) return `${file.name} is not an image.`;
  if (file.size > MAX_IMAGE_MIB * 2 ** 20) return `${file.name} has more than ${MAX_IMAGE_MIB} MiB.`;
  if (attached.length >= MAX_IMAGES) return `A request takes ${MAX_IMAGES} images at most.`;
  return null;
}

async function attach(files, onDisk) {
  const problems = new Set();
  for (const file of files) {
    const problem = refusal(file);
    if (problem) {
      problems.add(problem);
      continue;
    }
    try {
      // A copy, since the file on the disk may change or go.
      const copy = new File([await file.arrayBuffer()], file.name, { type: file.type });
      setAttached([...attached, { file: copy, onDisk }]);
    } catch {
      problems.add(`${file.name} cannot be read.`);
    }
  }
  setProblem([...problems].join("\n"));
  if (!problems.size) $("prompt").focus();
}

function onFiles(event) {
  const carried = event.dataTransfer ?? event.clipboardData;
  if (!carried.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dropping", event.type === "dragover");
  // A picture that is dragged from a web page comes with its markup.
  if (event.type === "drop") attach([...carried.files], !carried.types.includes("text/html"));
  if (event.type === "paste") attach([...carried.files], false);
}

for (const type of ["dragover", "dragleave", "drop", "paste"]) addEventListener(type, onFiles);
$("attach").onclick = () => $("files").click();
$("files").onchange = async () => {
  await attach([...$("files").files], true);
  $("files").value = "";
};
