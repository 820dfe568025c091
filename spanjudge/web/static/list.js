// Selecting rows of a table, and what can be done with them.

import { onAction, onSubmit, startBackfill } from "./lib/actions.js";
import { reportAddition } from "./lib/datasets.js";
import { all, element, keys, on, one, plural, withQuery } from "./lib/dom.js";
import { complain } from "./lib/notices.js";
import { operate, send } from "./lib/requests.js";

const MAX_SELECTED = 500; // their ids travel in an address

const bar = one("#selection");
const { unit, list } = bar.dataset;
const boxes = all("td.pick input");

// Each selected id, with its trace. A tab keeps them from page to page of one list, in any order.
let picked = new Map();
// A session's id may be on its traces' roots alone.
const column = unit === "session" ? "trace.session_id" : `${unit}_id`;
const selection = () => `${column} IN (${[...picked.keys()].map((id) => `'${id.replaceAll("'", "''")}'`).join(", ")})`;

function showSelection() {
  picked = new Map(JSON.parse(sessionStorage[list] ?? "[]"));
  for (const box of boxes) box.checked = picked.has(box.value);
  const here = boxes.filter((box) => box.checked).length;
  bar.hidden = !picked.size;
  one("b", bar).textContent = `${plural(picked.size, unit)} selected${here < picked.size ? `, ${here} on this page` : ""}`;
  one("#exported").textContent = picked.size ? "selected" : "matching";
  Object.assign(one("#pick-all") ?? {}, { checked: here === boxes.length, indeterminate: here && here < boxes.length });
  for (const link of all("#add-evaluator, [data-new-evaluator]")) {
    link.href = withQuery(link, { selection: picked.size && selection(), selected: picked.size });
  }
}

function pick(some, checked) {
  for (const { value, dataset } of some) checked ? picked.set(value, dataset.trace) : picked.delete(value);
  if (picked.size > MAX_SELECTED) complain(new Error(`At most ${MAX_SELECTED} rows can be selected. For more, use a filter.`));
  else sessionStorage[list] = JSON.stringify([...picked]);
  showSelection();
}

let lastPicked = 0;
on("click", "td.pick", (cell, event) => {
  const box = one("input", cell);
  const index = boxes.indexOf(box);
  const range = boxes.slice(Math.min(index, lastPicked), Math.max(index, lastPicked) + 1);
  pick(event.shiftKey ? range : [box], !picked.has(box.value));
  lastPicked = index;
});
on("change", "#pick-all", (box) => pick(boxes, box.checked));
on("click", "#pick-none", () => pick([...picked.keys()].map((value) => ({ value })), false));
addEventListener("pageshow", showSelection);
showSelection();

function move(step) {
  const links = all(".rows .row-link");
  const at = links.findIndex((link) => link.closest("tr").contains(document.activeElement));
  (links[Math.max(at + step, 0)] ?? one("[rel=next]"))?.focus();
}

keys({
  "/": () => one(".search input").select(),
  j: () => move(1),
  k: () => move(-1),
  x: () => document.activeElement.closest("tbody tr")?.querySelector(".pick input").click(),
});

onSubmit("#evaluate form", ({ monitor }) => startBackfill({ monitor: monitor.value, where: selection(), sample: 1 }));

onSubmit("#dataset form", async ({ dataset }) => {
  const done = await operate("datasets/add_trace_ids", { name: dataset.value.trim(), trace_ids: [...new Set(picked.values())] });
  one("#dataset").close();
  reportAddition(done);
});

// Fetched here, so that a refusal is explained on this page. With a selection, only that is exported.
onAction("[data-export]", async (link) => {
  link.closest(".menu").open = false;
  const only = { where: selection(), unit: null, search: null, project: null, since: null, until: null };
  const address = withQuery(link, picked.size ? only : {});
  const href = URL.createObjectURL(await (await send("GET", address)).blob());
  element("a", { href, download: `spans.${address.searchParams.get("format")}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
});
