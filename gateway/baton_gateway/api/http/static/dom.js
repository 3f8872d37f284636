// What every part of the page shares. Text from users, models and the server reaches the page only as text nodes and
// attributes, never as markup.

export const $ = (id) => document.getElementById(id);
export const make = (tag, properties = {}) => Object.assign(document.createElement(tag), properties);
export const fromTemplate = (id) => document.importNode($(id).content.firstElementChild, true);

// An alert that is written again is read out again, and loses the user's selection.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const setStatus = (text) => setText($("status"), text);
export const setProblem = (text) => setText($("problem"), text);

const showingFiles = new Set(); // of img elements

function releaseFiles() {
  for (const img of [...showingFiles].filter(({ isConnected }) => !isConnected)) {
    URL.revokeObjectURL(img.src);
    showingFiles.delete(img);
  }
}

// A file's URL lasts until the element shows another file, or has left the page.
export function showFile(img, file) {
  URL.revokeObjectURL(img.src);
  img.src = URL.createObjectURL(file);
  img.hidden = false;
  showingFiles.add(img);
  setTimeout(releaseFiles); // by then the caller has put this one on the page
}

export function base64Of(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}
