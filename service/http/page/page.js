// Whatever comes from a user or from the server is only ever set as textContent.

const SECONDS_SHOWN = 120;
const JOBS_SHOWN = 20;
const POLLS_FOR_EACH_JOB_LIST = 5; // the list can be long
const POLL_TIMEOUT_MS = 10_000;
const GAP_SECONDS = 4; // with no reading for so long, a chart's line breaks
// To learn its columns, the start of a text is sent, and any other file whole unless it is large.
const TEXT_SAMPLE_BYTES = 2 ** 20;
const MOST_SAMPLED_BYTES = 2 ** 28;
// Browsers' own guesses differ, and the server recognises binary formats by their content.
const MEDIA_TYPES = new Map(/* filled in by the server */);

const root = location.origin + location.pathname.replace(/\/?$/, "/");
const keyName = `sortyard key for ${root}`;
const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");

function bytes(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), units.length - 1);
  return `${Number((count / 1024 ** power).toFixed(1))} ${units[power]}`;
}

// Leaves equal text alone, which keeps a selection and spares a screen reader the repeat.
function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

async function call(path, { headers = {}, ...options }) {
  const key = sessionStorage.getItem(keyName);
  if (key) headers.authorization = `Bearer ${key}`;
  const response = await fetch(root + path, { headers, cache: "no-store", ...options }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  const isBarred = response.status === 403 && path === "v1/status"; // a key that only reads metrics
  if ((response.status === 401 || isBarred) && key === sessionStorage.getItem(keyName)) {
    askForKey(isBarred ? problem?.detail : key && "The server refused that key.");
  }
  throw new Error(problem?.detail ?? `The server answered ${response.status}.`);
}

const read = async (path) => (await call(path, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) })).json();

function askForKey(reason) {
  sessionStorage.removeItem(keyName);
  main.hidden = byId("forget").hidden = true;
  byId("sign-in").hidden = false;
  write(byId("summary"), "");
  write(byId("key-error"), reason ?? "");
  byId("key").focus();
}

// Returns a function that adds a reading, or with none only lets time go by.
function chart(title, format) {
  const card = byId("chart").content.firstElementChild.cloneNode(true);
  const part = (selector) => card.querySelector(selector);
  let readings = [];
  write(part("h2"), title);
  byId("charts").append(card);
  return (value = null, limit = readings.at(-1)?.limit ?? 0) => {
    const now = Date.now() / 1000;
    readings = [...readings.filter(({ at }) => now - at < SECONDS_SHOWN), { at: now, value, limit }];
    const highest = Math.max(...readings.map((reading) => reading.value));
    const top = Math.max(highest, Math.min(limit, 2 ** Math.ceil(Math.log2(highest + 1))), 1);
    const stretches = [];
    readings.forEach(({ at, value }, index) => {
      const before = readings[index - 1];
      if (value === null) return;
      if (!before || before.value === null || at - before.at > GAP_SECONDS) stretches.push([]);
      stretches.at(-1).push([SECONDS_SHOWN - (now - at), 40 - (40 * value) / top]);
    });
    const draw = (name, shape) => part(name).setAttribute("d", stretches.map(shape).join(" "));
    draw(".line", (points) => `M${points.join(" ")}`);
    draw(".area", (points) => `M${points[0][0]},40 ${points.join(" ")} V40Z`);
    part("svg").setAttribute("viewBox", `0 0 ${SECONDS_SHOWN} 40`);
    part("svg").setAttribute("aria-label", `At most ${format(highest)} in the last 2 minutes`);
    write(part("strong"), value === null ? "?" : format(value));
    write(part(".limit"), `of ${format(limit)}`);
    write(part(".scale"), format(top));
  };
}

const plotDevice = chart("Device memory", bytes);
const plotHost = chart("Host memory", bytes);
const plotQueue = chart("Queue", String);

function showStatus({ version, device, worker, memory, queue }) {
  const restarts = `${worker.restarts} worker restart${worker.restarts === 1 ? "" : "s"}`;
  const parts = [`${device.kind.toUpperCase()}: ${device.name}`, `version ${version}`, restarts];
  write(byId("summary"), [...(worker.pid === null ? ["The worker is down"] : []), ...parts].join(" · "));
  plotDevice(memory.device.used_bytes, memory.device.limit_bytes);
  plotHost(memory.host.used_bytes, memory.host.limit_bytes);
  plotQueue(queue.depth, queue.capacity);
}

function showList(name, entries) {
  const list = byId(name);
  byId(`no-${name}`).hidden = entries.length > 0;
  while (list.children.length > entries.length) list.lastElementChild.remove();
  entries.forEach(({ state, texts }, index) => {
    const row = list.children[index] ?? list.appendChild(byId("job").content.firstElementChild.cloneNode(true));
    row.firstElementChild.dataset.state = state;
    texts.forEach((text, place) => write(row.children[place], text));
  });
}

const withQuery = (name, query) => (query ? `${name}?${query}` : name);
const local = (time) => new Date(time).toLocaleString();

// Those that run come first, and a backlog takes at most half of the list.
function showJobs(jobs) {
  const [running, queued] = ["running", "queued"].map((state) => jobs.filter((job) => job.state === state));
  const finished = jobs.filter((job) => job.finished_at).reverse();
  const shown = [...running, ...queued.slice(0, JOBS_SHOWN / 2), ...finished].slice(0, JOBS_SHOWN);
  showList("jobs", shown.map((job) => {
    const state = job.state === "running" ? `running ${Math.round(100 * job.progress)}%` : job.state;
    const about = [local(job.created_at), job.id, ...(job.result_bytes === null ? [] : [bytes(job.result_bytes)])];
    return { state: job.state, texts: [state, withQuery(job.job, job.query), about.join(" · "), job.error?.detail ?? ""] };
  }));
}

function showRequests(requests) {
  showList("requests", requests.reverse().map(({ route, query, status, error, seconds, finished_at: at }) => {
    const texts = [String(status), withQuery(route, query), `${local(at)} · ${seconds.toFixed(3)} s`, error ?? ""];
    return { state: error ? "failed" : "succeeded", texts };
  }));
}

async function refresh(withJobs) {
  try {
    showStatus(await read("v1/status"));
    showRequests(await read("v1/requests"));
    if (withJobs || main.hidden) showJobs(await read("v1/jobs"));
    document.body.classList.remove("stale");
    main.hidden = false;
    byId("forget").hidden = sessionStorage.getItem(keyName) === null;
  } catch (error) {
    document.body.classList.add("stale");
    for (const plot of [plotDevice, plotHost, plotQueue]) plot();
    if (byId("sign-in").hidden) write(byId("summary"), error.message);
  }
}

async function poll(count) {
  if (!document.hidden && byId("sign-in").hidden) await refresh(count % POLLS_FOR_EACH_JOB_LIST === 0);
  setTimeout(poll, 1000, count + 1);
}

let sorting = new AbortController();

// Also cancels a sort that is under way.
function clearOutcome() {
  sorting.abort();
  URL.revokeObjectURL(byId("download").href);
  byId("download").hidden = true;
  write(byId("outcome"), "");
  write(byId("sort-error"), "");
}

const extensionOf = (file) => file.name.split(".").pop().toLowerCase();
const headersFor = (file) => ({ "content-type": MEDIA_TYPES.get(extensionOf(file)) ?? "application/octet-stream" });

// Names have commas between them, and are quoted as in CSV.
const quoted = (name) => (/[,"]|^\s|\s$|^$/.test(name) ? `"${name.replaceAll('"', '""')}"` : name);
const names = (text) =>
  [...text.matchAll(/"((?:[^"]|"")*)"|[^,\s][^,]*/g)].map(([all, inner]) => inner?.replaceAll('""', '"') ?? all.trim());

async function sampleOf(file) {
  if (file.size <= TEXT_SAMPLE_BYTES || !MEDIA_TYPES.has(extensionOf(file))) return file;
  const start = new Uint8Array(await file.slice(0, TEXT_SAMPLE_BYTES).arrayBuffer());
  const end = start.lastIndexOf(10) + 1;
  return file.slice(0, start[end] === 0 ? end + 1 : end); // a line end of UTF-16 has a second byte
}

// The sort will say what is wrong with a file, so nothing is said here.
async function showColumns(file) {
  const list = byId("columns");
  list.hidden = true;
  const body = await sampleOf(file);
  if (body.size > MOST_SAMPLED_BYTES) return;
  const stored = await call("v1/datasets?durable=false&ttl=60", { method: "POST", body, headers: headersFor(file) });
  const path = `v1/datasets/${(await stored.json()).id}`;
  const { columns } = await read(path).finally(() => call(path, { method: "DELETE" }));
  if (file !== byId("file").files[0] || !columns) return;
  list.replaceChildren(list.firstChild, ...columns.map((name) => {
    // Keys can be typed, so the keyboard need not pass through every column.
    const button = Object.assign(document.createElement("button"), { type: "button", className: "plain", tabIndex: -1 });
    write(button, name);
    button.addEventListener("click", () => {
      byId("by").value = [...new Set([...names(byId("by").value), name])].map(quoted).join(", ");
      clearOutcome();
    });
    return button;
  }));
  list.hidden = false;
}

function takeFile() {
  clearOutcome();
  if (byId("file").files.length) showColumns(byId("file").files[0]).catch(() => {});
}

function sortOptions() {
  const lines = byId("options").value.split("\n").map((line) => line.trim()).filter(Boolean);
  const others = lines.map((line) => line.match(/^([^=]*)=?(.*)$/).slice(1).map((part) => part.trim()));
  const spill = byId("spill").checked ? [["spill", "true"]] : [];
  const order = others.some(([name]) => name === "order") ? [] : [["order", byId("order").value]];
  return new URLSearchParams([...names(byId("by").value).map((name) => ["by", name]), ...order, ...spill, ...others]);
}

async function sort(file) {
  clearOutcome();
  const { signal } = (sorting = new AbortController());
  const query = sortOptions();
  const since = performance.now();
  write(byId("outcome"), `Sorting ${file.name}…`);
  try {
    const response = await call(`v1/sort?${query}`, { method: "POST", body: file, headers: headersFor(file), signal });
    // Without its type, so that a browser never shows the answer as a page of this origin.
    const answer = new Blob([await response.blob()], { type: "application/octet-stream" });
    const link = byId("download");
    link.href = URL.createObjectURL(answer);
    link.download = file.name.replace(/(\.[^.]*)?$/, (ending) => `-sorted${query.has("format") ? `.${query.get("format")}` : ending}`);
    link.hidden = false;
    write(link, `Download ${link.download} (${bytes(answer.size)})`);
    write(byId("outcome"), `Sorted in ${((performance.now() - since) / 1000).toFixed(2)} s.`);
  } catch (error) {
    // A browser reads a file no more once it has changed, and reports that as it does a network's failure.
    const hasChanged = await file.slice(0, 1).arrayBuffer().then(() => false, () => true);
    if (signal.aborted) return;
    if (hasChanged) byId("file").value = "";
    if (/\b(spill|date_format|types)\b/.test(error.message)) byId("more").open = true;
    write(byId("outcome"), "");
    write(byId("sort-error"), `${file.name}: ${hasChanged ? "It has changed since you chose it. Choose it again." : error.message}`);
  }
}

byId("docs").href = `${root}docs`;
byId("file").addEventListener("change", takeFile);
byId("sort").addEventListener("input", clearOutcome);
byId("sort").addEventListener("submit", (event) => {
  event.preventDefault();
  sort(byId("file").files[0]);
});
byId("sign-in").addEventListener("submit", async (event) => {
  event.preventDefault();
  sessionStorage.setItem(keyName, byId("key").value.trim());
  event.target.reset();
  event.target.hidden = true;
  await refresh(true);
  byId("file").focus();
});
byId("forget").addEventListener("click", () => {
  sessionStorage.removeItem(keyName);
  location.reload();
});
// Anywhere on the page, or a near miss would make the browser open the file.
for (const name of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("drop").classList.toggle("over", name === "dragover");
    if (name !== "drop" || !event.dataTransfer.files.length) return;
    const first = new DataTransfer();
    first.items.add(event.dataTransfer.files[0]);
    byId("file").files = first.files;
    takeFile();
    byId("by").focus();
  });
}
poll(0);
