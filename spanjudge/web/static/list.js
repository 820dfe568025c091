// Selecting rows of a table, and what can be done with them.

import { onSubmit, startBackfill } from "./lib/actions.js";
import { all, element, keys, on, one, plural } from "./lib/dom.js";
import { complain, toast } from "./lib/notices.js";
import { send } from "./lib/requests.js";

const unit = one(".rows")?.dataset.unit;
const boxes = all("td.pick input");
const picked = () => boxes.filter((box) => box.checked);
const selection = () => `${unit}_id IN (${picked().map((box) => `'${box.value.replaceAll("'", "''")}'`).join(", ")})`;

function withQuery(link, values) {
  const address = new URL(link.href);
  for (const [name, value] of Object.entries(values)) {
    if (value) address.searchParams.set(name, value);
    else address.searchParams.delete(name);
  }
  return address;
}

function showSelection() {
  const count = picked().length;
  one("#selection").hidden = !count;
  one("#selection b").textContent = `${plural(count, unit)} selected`;
  Object.assign(one("#pick-all"), { checked: count === boxes.length, indeterminate: count && count < boxes.length });
  for (const link of all("#add-evaluator, [data-new-evaluator]")) {
    link.href = withQuery(link, { selection: count && selection(), selected: count });
  }
}

function pick(some, checked) {
  for (const box of some) box.checked = checked;
  showSelection();
}

let lastPicked = 0;
on("click", "td.pick", (cell, event) => {
  const box = one("input", cell);
  const index = boxes.indexOf(box);
  const range = boxes.slice(Math.min(index, lastPicked), Math.max(index, lastPicked) + 1);
  pick(event.shiftKey ? range : [box], event.target === box ? box.checked : !box.checked);
  lastPicked = index;
});
on("change", "#pick-all", (box) => pick(boxes, box.checked));
on("click", "#pick-none", () => pick(boxes, false));
if (unit) addEventListener("pageshow", showSelection);

function move(step) {
  const links = all(".rows .row-link");
  const at = links.findIndex((link) => link.closest("tr").contains(document.activeElement));
  links[Math.max(at + step, 0)]?.focus();
}

keys({
  "/": () => one(".search input").select(),
  j: () => move(1),
  k: () => move(-1),
  x: () => document.activeElement.closest("tbody tr")?.querySelector(".pick input").click(),
});

onSubmit("#evaluate form", ({ monitor }) => startBackfill({ monitor: monitor.value, where: selection(), sample: 1 }));

onSubmit("#dataset form", async ({ dataset }) => {
  const path = `/datasets/${encodeURIComponent(dataset.value.trim())}`;
  const traceIds = [...new Set(picked().map((box) => box.dataset.trace))];
  const done = await (await send("POST", `/v1${path}/traces`, { trace_ids: traceIds })).json();
  const words = [`Added ${plural(done.added, "example")}.`];
  if (done.unchanged) words.push(`${done.unchanged} already there.`);
  if (done.without_input) words.push(`${done.without_input} had no input.`);
  one("#dataset").close();
  toast(words.join(" "), { link: done.version && { href: path, textContent: "Open the dataset" } });
});

// Fetched here, so that a refusal is explained on this page. With a selection, only that is exported.
on("click", "[data-export]", async (link, event) => {
  event.preventDefault();
  link.closest(".menu").open = false;
  const address = withQuery(link, picked().length ? { where: selection(), since: null, until: null } : {});
  try {
    const href = URL.createObjectURL(await (await send("GET", address)).blob());
    element("a", { href, download: `spans.${address.searchParams.get("format")}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    complain(error);
  }
});
