// The history in the browser's IndexedDB, which all the tabs of one gateway share.
//
// An entry is { version, id, time, request, runs, verdict }: see form.js for the request, and run.js for the runs.
// A change to any of those shapes needs a new VERSION, and a reader for the old one.

export const MAX_ENTRIES = 100;
export const MAX_MIB = 256;
const VERSION = 2;
const READABLE = [1, 2]; // version 1 is version 2 with no masks, videos or jobs
const STORE = "history";

let unsaved = []; // entries that the browser refused, which last until the page closes

export function newEntry(request, runs, verdict) {
  const time = Date.now();
  return { version: VERSION, id: `${time}-${Math.random()}`, time, request, runs, verdict };
}

const resultOf = (request) => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

// Runs `work` on the store, and returns its result once the changes are committed.
async function transact(mode, work) {
  const opening = indexedDB.open("baton-playground", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore(STORE, { keyPath: "id" });
  const database = await resultOf(opening);
  try {
    const transaction = database.transaction(STORE, mode);
    const committed = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const [result] = await Promise.all([work(transaction.objectStore(STORE)), committed]);
    return result;
  } finally {
    database.close();
  }
}

// An entry of another version is neither shown nor dropped, so it outlives a rollback of the gateway.
async function readable(store) {
  return (await resultOf(store.getAll())).filter(({ version }) => READABLE.includes(version));
}

const newestFirst = (entries) => entries.toSorted((one, other) => other.time - one.time);

function bytesOf({ request, runs }) {
  const files = [...request.images, ...runs.flatMap(({ picture }) => picture ?? [])].map(({ file }) => file);
  return files.reduce((total, { size }) => total + size, JSON.stringify([request, runs]).length);
}

// The entries that fit in the bounds. The first always stays.
function fitting(entries) {
  let bytes = 0;
  return entries.filter((entry, index) => {
    bytes += bytesOf(entry);
    return index === 0 || (index < MAX_ENTRIES && bytes <= MAX_MIB * 2 ** 20);
  });
}

export async function listEntries() {
  const stored = await transact("readonly", readable).catch(() => []); // `addEntry` reports a store that fails
  return newestFirst([...stored, ...unsaved]);
}

// Returns whether the browser has stored it.
export async function addEntry(entry) {
  try {
    await transact("readwrite", async (store) => {
      const older = newestFirst(await readable(store));
      const kept = fitting([entry, ...older]);
      for (const { id } of older.filter((other) => !kept.includes(other))) store.delete(id);
      store.put(entry);
    });
    return true;
  } catch {
    unsaved = fitting([entry, ...unsaved]);
    return false;
  }
}

export async function deleteEntry(id) {
  if (unsaved.some((entry) => entry.id === id)) unsaved = unsaved.filter((entry) => entry.id !== id);
  else await transact("readwrite", (store) => store.delete(id));
}

export async function clearEntries() {
  unsaved = [];
  await transact("readwrite", (store) => store.clear());
}
