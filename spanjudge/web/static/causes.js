// The search for causes, which can be cancelled, and making a dataset of what it finds.

import { onSubmit } from "./lib/actions.js";
import { reportAddition } from "./lib/datasets.js";
import { on, one } from "./lib/dom.js";
import { problem } from "./lib/notices.js";
import { html, operate } from "./lib/requests.js";

async function search() {
  const [place, stop, started] = [one("#findings"), new AbortController(), Date.now()];
  place.replaceChildren(one("#searching").content.cloneNode(true));
  one("button", place).onclick = () => stop.abort();
  const clock = setInterval(() => (one("[data-elapsed]").textContent = `${Math.round((Date.now() - started) / 1000)} s`), 1000);
  try {
    place.innerHTML = await html("GET", place.dataset.address, undefined, stop);
  } catch (error) {
    place.replaceChildren(problem(stop.signal.aborted ? new Error("The search was cancelled.") : error, search));
    if (stop.signal.aborted) one("button", place).focus();
  }
  clearInterval(clock);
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
