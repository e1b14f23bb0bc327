import { address, baseName, byId, element, json, latestOnly, pageAddress, request, view } from "./shared.js";

const searching = latestOnly(byId("search-status"));
const viewing = latestOnly(byId("viewer-status"));
const stacked = matchMedia("(max-width: 760px)");

function press(group, chosen) {
  for (const button of group.querySelectorAll("button")) button.ariaPressed = button === chosen;
}

function highlight(hit, query) {
  viewing(query ? "Finding the words on the page…" : "", async (signal) => {
    const response = await request(pageAddress(hit, query ? "heatmap" : "image", query), { signal });
    const picture = await response.blob();
    URL.revokeObjectURL(byId("page").src);
    byId("page").src = URL.createObjectURL(picture);
  });
}

function show(hit, q) {
  view.chosen = hit;
  const title = `${baseName(hit.file)}, page ${hit.page}`;
  Object.assign(byId("viewer-title"), { textContent: title, title: hit.file });
  Object.assign(byId("page"), { src: pageAddress(hit, "image"), alt: title });
  const words = q.trim().split(/\s+/).map((text, word) => [text, { q, word }]);
  const choices = view.status.kind === "col" ? [["All words", { q }], ...words, ["No highlight"]] : [];
  const buttons = choices.map(([text, query]) => {
    const onclick = ({ currentTarget }) => {
      press(byId("words"), currentTarget);
      highlight(hit, query);
    };
    return element("button", { onclick }, text);
  });
  byId("words").replaceChildren(...buttons);
  byId("viewer").hidden = false;
  buttons[0]?.click();
}

function card(hit, q) {
  const onclick = ({ currentTarget, isTrusted }) => {
    press(byId("hits"), currentTarget);
    show(hit, q);
    if (isTrusted && stacked.matches) byId("viewer-title").focus();
  };
  const thumbnail = element("img", { src: pageAddress(hit, "image", { size: 360 }), alt: "", loading: "lazy" });
  const name = element("strong", {}, baseName(hit.file));
  const details = element("span", {}, `page ${hit.page} · ${hit.score.toFixed(2)}`);
  return element("li", {}, element("button", { onclick, title: hit.file }, thumbnail, name, details));
}

byId("search-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const { q, mode } = Object.fromEntries(new FormData(event.target));
  searching("Searching…", async (signal) => {
    const hits = await json(address("search", { q, mode, top: 12 }), { signal });
    byId("hits").replaceChildren(...hits.map((hit) => card(hit, q)));
    byId("viewer").hidden = true;
    byId("hits").querySelector("button")?.click();
    return hits.length ? `The best pages for “${q}”` : `No page's text has a word of “${q}”.`;
  });
});
