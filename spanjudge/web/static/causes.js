// The search for causes, which can be cancelled, and making a dataset of what it finds.

import { onSubmit } from "./lib/actions.js";
import { reportAddition } from "./lib/datasets.js";
import { on, one } from "./lib/dom.js";
import { problem } from "./lib/notices.js";
import { html, operate, poll } from "./lib/requests.js";

async function search() {
  const [place, stop, started] = [one("#findings"), new AbortController(), Date.now()];
  place.replaceChildren(one("#searching").content.cloneNode(true));
  one("button", place).onclick = () => stop.abort();
  const [stage, elapsed, run] = [one("[data-stage]"), one("[data-elapsed]"), Math.random().toString(36).slice(2)];
  poll(async (options) => {
    if (!stage.isConnected) return true;
    elapsed.textContent = `· ${Math.round((Date.now() - started) / 1000)} s`;
    const words = await html("GET", `/parts/stage?run=${run}`, undefined, options);
    if (words && words !== stage.textContent) stage.textContent = words;
  }, 500);
  try {
    place.innerHTML = await html("GET", `${place.dataset.address}&run=${run}`, undefined, stop);
  } catch (error) {
    place.replaceChildren(problem(stop.signal.aborted ? new Error("The search was cancelled.") : error, search));
    if (stop.signal.aborted) one("button", place).focus();
  }
}
search();

let filters;
on("click", "[data-failing]", ({ dataset }) => {
  filters = dataset;
  one("#keep").showModal();
});

onSubmit("#keep form", async ({ dataset, limit, failing }) => {
  const where = failing.checked ? filters.failing : filters.where;
  const done = await operate("datasets/add_traces", { name: dataset.value.trim(), where, limit: limit.valueAsNumber });
  one("#keep").close();
  reportAddition(done);
});
