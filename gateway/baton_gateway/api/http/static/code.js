// A request as code that runs as it is copied. The key comes from the environment, so the code is safe to share.

import { $, base64Of, make, setProblem, setStatus } from "./dom.js";
import { asMessage, gateway } from "./gateway.js";

const target = () => `${location.hostname}:${gateway.grpc_port}`;
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const literal = JSON.stringify; // Python reads JSON's strings and numbers alike

// The code reads a file that the user has, by its name. It carries any other image inside it, in base64.
function sourcesOf(images) {
  const isUnique = (name) => images.filter(({ file }) => file.name === name).length === 1;
  const sourceOf = async ({ file, onDisk }) =>
    onDisk && isUnique(file.name) ? { path: file.name } : { data: await base64Of(file) };
  return Promise.all(images.map(sourceOf));
}

// Names for the results, which overwrite neither each other nor an input.
function* outputNames(sources, ending) {
  for (let number = 1; ; number++) {
    const name = number === 1 ? `baton.${ending}` : `baton-${number}.${ending}`;
    if (!sources.some(({ path }) => path?.toLowerCase() === name)) yield name;
  }
}

function python({ prompt, draws, isVideo }, runs, sources, mask) {
  const imports = [];
  if (mask || sources.some(({ path }) => !path)) imports.push("import base64");
  if (gateway.wants_key) imports.push("import os");
  const lines = [...imports, ...(imports.length ? [""] : []), "from baton import Client", ""];
  if (sources.length) {
    const images = sources.map(({ path, data }) => (path ? literal(path) : `base64.b64decode("${data}")`));
    if (sources.some(({ path }) => path)) lines.push("# Run this in the folder that has the images.");
    lines.push(`images = [${images.join(", ")}]`);
  }
  if (mask) lines.push(`mask = base64.b64decode("${mask}")`);
  const access = [literal(target())];
  if (gateway.wants_key) access.push('api_key=os.environ["BATON_API_KEY"]');
  if (gateway.tls) access.push("tls=True");
  lines.push(`with Client(${access.join(", ")}) as client:`);
  const names = outputNames(sources, isVideo ? "mp4" : "png");
  for (const { options } of runs) {
    const given = Object.entries(options).map(([name, value]) => `${name}=${name === "seed" ? value : literal(value)}`);
    if (sources.length) given.push("images=images");
    if (mask) given.push("mask=mask");
    lines.push(`    result = client.generate(${[literal(prompt), ...given].join(", ")})`);
    lines.push(draws ? `    result.images[0].save("${names.next().value}")` : "    print(result.text)");
  }
  return lines.join("\n");
}

function grpcurl({ prompt }, runs, sources, mask) {
  const words = ["grpcurl"];
  if (!gateway.tls) words.push("-plaintext");
  if (gateway.wants_key) words.push('-H "authorization: Bearer $BATON_API_KEY"');
  const command = (data) => [...words, "-d", data, quoted(target()), "baton.v1.Gateway/Generate"].join(" ");
  const images = sources.map(({ path, data }, index) => {
    const content = path ? `base64 < ${quoted(path)} | tr -d '\\n'` : `printf %s '${data}'`;
    return `  printf %s '${index ? "," : ""}{"data":"'; ${content}; printf %s '"}'`;
  });
  const commands = runs.map(({ options }) => {
    const json = JSON.stringify({ ...asMessage(prompt, options), mask: mask && { data: mask } });
    if (!images.length) return command(quoted(json));
    const opening = quoted(`${json.slice(0, -1)},"images":[`);
    return ["{", `  printf %s ${opening}`, ...images, "  printf %s ']}'", `} | ${command("@")}`].join("\n");
  });
  return commands.join("\n");
}

const LANGUAGES = { python, grpcurl };
const buttons = $("code").querySelectorAll("button");
let shown = null; // { request, runs, sources }

export async function showCode(entry) {
  shown = null;
  $("code").hidden = !entry || Boolean(entry.request.isPartial);
  $("snippet").replaceChildren();
  if (!entry) return;
  const own = (shown = { request: entry.request, runs: entry.runs });
  own.mask = entry.request.mask ? await base64Of(entry.request.mask) : undefined;
  own.sources = await sourcesOf(entry.request.images);
  drawCode();
}

// An image's base64 is all there, in a span that shows only its start.
export function drawCode() {
  if (!shown?.sources || !gateway.grpc_port) return;
  const { language } = $("code").querySelector("[aria-pressed=true]").dataset;
  const code = LANGUAGES[language](shown.request, shown.runs, shown.sources, shown.mask);
  if (code === $("snippet").textContent) return;
  const pieces = code.split(/(?<=b64decode\("|printf %s ')([\w+/=]+)/);
  const nodes = pieces.map((text, index) => (index % 2 ? make("span", { textContent: text }) : text));
  $("snippet").replaceChildren(...nodes);
}

async function copy(chosen) {
  for (const button of buttons) button.setAttribute("aria-pressed", button === chosen);
  drawCode();
  if (!$("snippet").textContent) return setProblem("The code needs the gateway's address, so connect to it first.");
  try {
    await navigator.clipboard.writeText($("snippet").textContent);
    setStatus("Copied");
  } catch {
    // Over plain HTTP, only localhost gets the clipboard.
    getSelection().selectAllChildren($("snippet"));
    if (document.execCommand("copy")) setStatus("Copied");
    else setProblem("The code is selected. Copy it with the keyboard.");
  }
}

for (const button of buttons) button.onclick = () => copy(button);
