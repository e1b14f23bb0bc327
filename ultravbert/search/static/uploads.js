import { address, byId, element, json, view } from "./shared.js";

// Files that the server does not list: still on their way, or refused.
const local = new Set();
let timer;

function row({ name, state, done, total, error }) {
  const bar = element("progress", total ? { value: done, max: total, ariaLabel: name } : { ariaLabel: name });
  const outcome = { done: "added", failed: error, indexing: total ? `${done} of ${total} pages` : "" }[state] ?? state;
  const isBusy = state !== "done" && state !== "failed";
  return element("li", { className: state === "failed" ? "error" : "" },
    element("strong", {}, name), isBusy ? bar : "", element("span", {}, outcome));
}

async function refresh() {
  const uploads = await json(address("uploads"));
  view.status = await json(address("status"));
  byId("uploads").replaceChildren(...[...uploads, ...local].map(row));
  byId("size").textContent = `${view.status.pages.toLocaleString("en")} page${view.status.pages === 1 ? "" : "s"}`;
  clearTimeout(timer);
  if (uploads.some(({ state }) => state === "waiting" || state === "indexing")) timer = setTimeout(refresh, 500);
}

async function send(files) {
  for (const file of [...files]) {
    const upload = { name: file.name, state: "sending" };
    local.add(upload);
    await refresh();
    try {
      const limit = view.status.max_upload;
      if (limit && file.size > limit) throw new Error(`The file is larger than the limit of ${limit / 1e6} MB.`);
      await json(address("uploads", { name: file.name }), { method: "POST", body: file });
      local.delete(upload);
    } catch (error) {
      Object.assign(upload, { state: "failed", error: error.message });
    }
    await refresh();
  }
}

byId("add").hidden = !view.status.max_upload;
byId("add").addEventListener("click", () => byId("chooser").click());
byId("chooser").addEventListener("change", ({ target }) => send(target.files).then(() => (target.value = "")));
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", kind === "dragover");
    if (kind === "drop") send(event.dataTransfer.files);
  });
}
await refresh();
