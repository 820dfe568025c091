// Choosing a span in the waterfall changes only the pane beside it, and the address.

import { all, keys, on, one } from "./lib/dom.js";
import { problem } from "./lib/notices.js";
import { send } from "./lib/requests.js";

const current = () => one(".waterfall [aria-current]");

async function choose(link) {
  if (!link?.matches(".waterfall > a")) return;
  current().removeAttribute("aria-current");
  link.setAttribute("aria-current", "true");
  link.focus();
  history.replaceState(null, "", link.href);
  const query = new URLSearchParams({ trace_id: link.parentNode.dataset.trace, span_id: new URL(link.href).searchParams.get("span") });
  const pane = one("#span");
  try {
    const html = await (await send("GET", `/parts/span?${query}`)).text();
    if (link !== current()) return;
    const open = all(".fold[open] > summary", pane).map((summary) => summary.firstChild.data);
    pane.innerHTML = html;
    for (const summary of all(".fold > summary", pane)) summary.parentNode.open = open.includes(summary.firstChild.data);
    pane.scrollTop = 0;
  } catch (error) {
    pane.replaceChildren(problem(error));
  }
}

on("click", ".waterfall > a", (link, event) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  choose(link);
});
keys({ j: () => choose(current().nextElementSibling), k: () => choose(current().previousElementSibling) });
on("keydown", ".waterfall > a", (link, event) => {
  const next = { ArrowDown: link.nextElementSibling, ArrowUp: link.previousElementSibling }[event.key];
  if (next) event.preventDefault();
  choose(next);
});
current().scrollIntoView({ block: "nearest" });
