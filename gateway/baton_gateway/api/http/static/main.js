// A request's way through the page. It runs as the attempt, above the last result, and replaces that only when it
// has a result of its own. So a failure or a cancellation erases nothing.

import { adviceFor, showAdvice } from "./advice.js";
import { setAttached } from "./attachments.js";
import { Card, drawCards, verdictOn } from "./card.js";
import { showCode } from "./code.js";
import { askForKey, connect, keepConnected } from "./connection.js";
import { $, setProblem, setStatus } from "./dom.js";
import { chooseModel, chosenModel, fillForm, markInvalid, readForm } from "./form.js";
import { changesPictures, findModel, gateway } from "./gateway.js";
import { addEntry, clearEntries, deleteEntry, listEntries, newEntry } from "./history.js";
import { markCurrent, showEntries } from "./history_list.js";
import { keepListingJobs } from "./job_list.js";
import { execute, runsOf } from "./run.js";

const STILL_RUNNING = "A request is still running. Wait for it, or cancel it.";

let entries = []; // the history, newest first
let current = null; // the entry that is shown as the result
let running = null; // the attempt's AbortController

const reveal = (element) => element.scrollIntoView({ block: "nearest" });

// aria-disabled, since a button that is truly disabled would drop the keyboard's focus.
function setRunning(controller) {
  running = controller;
  $("go").setAttribute("aria-disabled", Boolean(controller));
  $("cancel").setAttribute("aria-disabled", !controller);
}

async function send(request, jobId) {
  if (running) return setProblem(STILL_RUNNING);
  setRunning(new AbortController());
  setStatus("Generating…");
  setProblem("");
  markInvalid(null);
  try {
    await attempt(request, running.signal, jobId);
  } finally {
    setRunning(null);
    if ($("problem").textContent === STILL_RUNNING) setProblem("");
  }
}

async function attempt(request, signal, jobId) {
  const runs = runsOf(request);
  const cards = runs.map((run) => new Card(request, run));
  const lastPicture = [current, ...entries].find((entry) => entry?.request.draws && !entry.request.isVideo)?.runs[0].picture.file;
  showAdvice(jobId ? null : adviceFor(request, lastPicture));
  drawCards(cards);
  $("attempt").replaceChildren(...cards.map(({ element }) => element));
  $("welcome").hidden = true;
  if (!current) showCode({ request, runs });
  reveal($("latest"));

  const errors = await runAll(cards, signal, jobId);
  const finished = runs.filter((run) => run.summary);
  if (finished.length) await keep(request, finished);
  for (const card of cards) {
    if (card.run.summary) card.element.remove();
    else if (signal.aborted) card.fail("Cancelled", "");
    else card.fail("Failed", errors.get(card).message);
  }
  setStatus(!errors.size ? "Done" : signal.aborted ? "Cancelled" : "Failed");
  if (signal.aborted || !errors.size) return;
  const [error] = errors.values();
  markInvalid(error.param);
  reveal($("latest"));
  if (error.needsKey) askForKey(error.message);
  else if (!error.param) connect(); // the server may be the cause
}

// Compared runs go one after the other, so that neither slows the other. Returns the errors by card.
async function runAll(cards, signal, jobId) {
  const errors = new Map();
  let frame = 0;
  const redraw = () => {
    cancelAnimationFrame(frame);
    frame = 0;
    drawCards(cards);
  };
  const changed = () => {
    frame ||= requestAnimationFrame(redraw);
  };
  for (const card of cards) {
    await execute(card.request, card.run, signal, changed, jobId).catch((error) => errors.set(card, error));
  }
  redraw();
  return errors;
}

// When one side of a comparison has failed, the other is kept as a request of its own.
async function keep(request, runs) {
  const entry = runs.length === 2
    ? newEntry(request, runs, await verdictOn(...runs).catch(() => ""))
    : newEntry({ ...request, options: runs[0].options, compare: "" }, runs, "");
  if (!await addEntry(entry)) {
    setProblem("The browser did not store this result, so a reload will lose it. Save it, or clear the history.");
  }
  await loadHistory();
  showResult(entry);
}

function showResult(entry) {
  current = entry;
  const cards = entry?.runs.map((run) => new Card(entry.request, run)) ?? [];
  drawCards(cards);
  for (const card of cards.filter(({ run }) => run.picture && !entry.request.isVideo)) {
    Object.assign(card.find(".edit"), { hidden: false, onclick: () => edit(card.run) });
  }
  $("runs").replaceChildren(...cards.map(({ element }) => element));
  $("verdict").textContent = entry?.verdict ?? "";
  $("result").hidden = !entry;
  $("welcome").hidden = Boolean(entry) || $("attempt").hasChildNodes();
  markCurrent(entry?.id);
  showCode(entry);
}

function dismissAttempt() {
  if (running) return;
  $("attempt").replaceChildren();
  showAdvice(null);
}

function edit({ picture }) {
  chooseModel([chosenModel(), ...gateway.models].find(changesPictures).alias);
  setAttached([{ file: picture.file, onDisk: false }]);
  $("prompt").focus();
  $("prompt").select();
}

const ACTIONS = {
  open(entry) {
    dismissAttempt();
    showResult(entry);
    reveal($("result"));
  },
  repeat: ({ request }) => send(request),
  fill({ request }) {
    const alias = request.options.model;
    fillForm(request);
    setProblem(findModel(alias) ? "" : `The model “${alias}” is not connected, so the form keeps its model.`);
    reveal($("form"));
  },
  delete: ({ id }) => forget(deleteEntry(id)),
};

async function loadHistory() {
  entries = await listEntries();
  showEntries(entries, ACTIONS);
  markCurrent(current?.id);
}

async function forget(deleting) {
  await deleting.catch(() => setProblem("The browser did not let this page change its stored history."));
  await loadHistory();
  dismissAttempt();
  showResult(entries.find(({ id }) => id === current?.id) ?? entries[0]);
}

$("form").onsubmit = async (event) => {
  event.preventDefault();
  if (!chosenModel()) await connect();
  if (chosenModel()) send(await readForm());
};
for (const button of $("examples").children) {
  button.onclick = () => {
    $("prompt").value = button.textContent;
    $("prompt").focus();
    $("form").requestSubmit();
  };
}
$("cancel").onclick = () => running?.abort();
$("dismiss").onclick = () => setProblem("");
$("clear").onclick = () => confirm("Delete every result from this browser?") && forget(clearEntries());
addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
addEventListener("focus", loadHistory); // another tab may have changed it

keepConnected();
keepListingJobs(send);
await loadHistory();
if (!current && entries.length) showResult(entries[0]);
