// The history on the page.

import { $, fromTemplate, showFile } from "./dom.js";
import { MAX_ENTRIES, MAX_MIB } from "./history.js";

function settingsOf({ request: { options, compare, images, mask }, runs }) {
  const { model, seed, cache_backend, ...others } = options;
  const compared = (run, index) => (index && compare === "fast" ? "the fast preset" : run.backend ?? []);
  const caches = runs.flatMap(compared).join(" against ");
  const settings = [
    `seed ${seed}`,
    model,
    (compare || cache_backend || caches !== "none") && caches.replace(/\bnone\b/g, "no cache"),
    ...Object.entries(others).map(([name, value]) => `${name.replaceAll("_", " ")} ${value}`),
    images.length && `from ${images.length === 1 ? "an image" : `${images.length} images`}`,
    mask && "with a mask",
  ];
  return settings.filter(Boolean).join(" · ");
}

function itemOf(entry, actions) {
  const item = fromTemplate("entry");
  const { picture } = entry.runs[0];
  item.dataset.id = entry.id;
  item.title = new Date(entry.time).toLocaleString();
  item.querySelector(".prompt").textContent = entry.request.prompt;
  item.querySelector(".facts").textContent = settingsOf(entry);
  item.querySelector(".repeat").hidden = Boolean(entry.request.isPartial);
  if (picture?.file.type.startsWith("image/")) showFile(item.querySelector("img"), picture.file);
  for (const [name, act] of Object.entries(actions)) item.querySelector(`.${name}`).onclick = () => act(entry);
  return item;
}

// `actions` has a function for each of an item's buttons. Items that are there already stay, with their focus.
export function showEntries(entries, actions) {
  const list = $("entries");
  const ids = entries.map(({ id }) => id);
  for (const item of [...list.children]) {
    if (!ids.includes(item.dataset.id)) item.remove();
  }
  entries.forEach((entry, index) => {
    const item = list.children[index] ?? null;
    if (item?.dataset.id !== entry.id) list.insertBefore(itemOf(entry, actions), item);
  });
  $("clear").hidden = !entries.length;
  $("bounds").textContent = `This browser keeps your last ${MAX_ENTRIES} results, up to ${MAX_MIB} MiB.`;
}

export function markCurrent(id) {
  for (const item of $("entries").children) item.setAttribute("aria-current", item.dataset.id === id);
}
