// Keeps the list of models fresh, says when the chosen one cannot serve, and asks for the API key.

import { drawCode } from "./code.js";
import { $, setStatus, setText } from "./dom.js";
import { chosenModel, fitForm } from "./form.js";
import { gateway, listModels, storedKey } from "./gateway.js";

const WAITING_POLL_MS = 1000;
const READY_POLL_MS = 5000;

let state = "";
let keyIsRefused = false; // polling would only add refusals to the gateway's metrics

// Only a change goes to the status line, so that a poll leaves "Done" there.
function report(status, sentence = "") {
  if (status !== state) setStatus(status);
  state = status;
  setText($("connection"), sentence);
}

function reportModel() {
  const { alias, pipeline, ready, replicas = [] } = chosenModel();
  if (ready) return report(`Ready · ${pipeline}`);
  const stages = new Set(replicas.filter((replica) => !replica.ready).map((replica) => replica.stage));
  const missing = [...stages].join(" and ");
  report("Not ready", `The model “${alias}” is not ready yet: it waits for ${missing}. This page keeps checking.`);
}

function showModels() {
  keyIsRefused = false;
  $("change-key").hidden = !(gateway.wants_key || storedKey());
  fitForm();
  reportModel();
  drawCode(); // it names the gateway's port
}

export async function connect() {
  try {
    await listModels(storedKey());
  } catch (error) {
    if (error.needsKey) askForKey(error.message);
    else report("Not connected", `${error.message} This page keeps checking.`);
    return;
  }
  if (keyIsRefused) $("unlock").hidden = true;
  showModels();
}

export async function keepConnected() {
  if (!keyIsRefused && !(state && document.hidden)) await connect();
  setTimeout(keepConnected, state.startsWith("Ready") ? READY_POLL_MS : WAITING_POLL_MS);
}

function openKeyForm(problem) {
  $("unlock").hidden = false;
  $("remove-key").hidden = !storedKey();
  $("key-problem").textContent = problem;
  $("key").focus();
  $("key").select();
  $("unlock").scrollIntoView({ block: "nearest" });
}

export function askForKey(problem) {
  keyIsRefused = true;
  $("change-key").hidden = true;
  report("The gateway needs an API key");
  openKeyForm(problem);
}

// A key is tried before it is kept, so a typo does not cost the one that works.
async function useKey(key) {
  if (!/^[!-~]+$/.test(key)) return openKeyForm("An API key has only ASCII characters, and no spaces.");
  try {
    await listModels(key);
  } catch (error) {
    return openKeyForm(error.message);
  }
  sessionStorage.setItem("key", key);
  $("key").value = "";
  $("unlock").hidden = true;
  showModels();
  $("prompt").focus();
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  useKey($("key").value.trim());
};
$("remove-key").onclick = () => {
  sessionStorage.removeItem("key");
  $("key").value = "";
  $("unlock").hidden = true;
  connect();
};
$("change-key").onclick = () => {
  if ($("unlock").hidden) openKeyForm("");
  else $("unlock").hidden = true;
};
$("model").onchange = () => {
  fitForm();
  if (!keyIsRefused) reportModel();
};
