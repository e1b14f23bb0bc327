import { address, baseName, byId, element, json, latestOnly, pageAddress, view } from "./shared.js";

const filling = latestOnly(byId("fill-status"));
const { file, page, text } = byId("fill-form").elements;
const chosen = () => ({ id: file.value, page: page.value });

function showPage() {
  page.max = file.selectedOptions[0]?.dataset.pages ?? 1;
  page.value = Math.max(1, Math.min(page.value, page.max));
  byId("fill-page").hidden = !file.value;
  if (file.value) byId("fill-page").src = pageAddress(chosen(), "image");
  byId("candidates").replaceChildren();
}

function table(candidates, place) {
  const rows = candidates.map(({ word, probability }) =>
    element("li", {}, element("strong", {}, word), element("meter", { value: probability, ariaHidden: true }),
      `${(100 * probability).toFixed(1)}%`));
  return element("section", {}, element("h2", {}, `Mask ${place + 1}`), element("ol", {}, ...rows));
}

byId("fill-tab").addEventListener("click", () => filling("", async (signal) => {
  const { id, page: number } = view.chosen ?? chosen();
  const files = await json(address("files"), { signal });
  file.replaceChildren(...files.map((each) => {
    const option = new Option(baseName(each.file), each.id, false, each.id === id);
    option.dataset.pages = each.pages;
    return option;
  }));
  page.value = number;
  showPage();
}));
file.addEventListener("change", showPage);
page.addEventListener("change", showPage);

byId("insert-mask").addEventListener("click", () => {
  text.setRangeText("<|mask|>", text.selectionStart, text.selectionEnd, "end");
  text.focus();
});

byId("fill-form").addEventListener("submit", (event) => {
  event.preventDefault();
  filling("Reading the page…", async (signal) => {
    const [body, headers] = [JSON.stringify({ text: text.value }), { "Content-Type": "application/json" }];
    const masks = await json(pageAddress(chosen(), "fill"), { method: "POST", body, headers, signal });
    byId("candidates").replaceChildren(...masks.map(table));
  });
});
