// A trace's page. Its address holds the chosen span, the search and what is collapsed, and the server does the rest.

import { all, element, keys, on, one, withQuery } from "./lib/dom.js";
import { labelling } from "./lib/labels.js";
import { complain, problem } from "./lib/notices.js";
import { refresh } from "./lib/parts.js";
import { html } from "./lib/requests.js";

const current = () => one(".waterfall [aria-current]");
const spanOf = (link) => new URL(link.href).searchParams.get("span");
const address = (changes) => withQuery(location, changes);

function reveal() {
  const [list, row] = [one(".waterfall"), current().parentNode];
  const top = row.offsetTop - list.scrollTop;
  if (top < 0 || top + row.offsetHeight > list.clientHeight) list.scrollTop = row.offsetTop - list.clientHeight / 2;
}

// One after another, since each starts from the span that the one before it chose.
let showing = Promise.resolve();
function show(changes, { focus = true } = {}) {
  showing = showing
    .then(async () => {
      const wanted = { span: spanOf(current()), ...changes() };
      await refresh(address(wanted), "found", "waterfall", "span");
      history.replaceState(null, "", address({ ...wanted, go: null, span: spanOf(current()) }));
      if (spanOf(current()) !== wanted.span) one("#span").scrollTop = 0;
      if (focus) current().focus({ preventScroll: true });
      reveal();
    })
    .catch(complain);
}

/** A span that is in the list changes only the pane beside it. */
async function choose(link) {
  current().tabIndex = -1;
  current().ariaCurrent = null;
  Object.assign(link, { ariaCurrent: "true", tabIndex: 0 }).focus();
  history.replaceState(null, "", address({ span: spanOf(link) }));
  const query = new URLSearchParams({ trace_id: one(".waterfall").dataset.trace, span_id: spanOf(link) });
  const shown = await html("GET", `/parts/span?${query}`).then(
    (markup) => element("template", { innerHTML: markup }).content,
    (error) => problem(error, () => choose(link)),
  );
  if (link !== current()) return;
  const pane = one("#span");
  const open = all(".fold[open] > summary", pane).map((summary) => summary.firstChild.data);
  pane.replaceChildren(shown);
  for (const summary of all(".fold > summary", pane)) summary.parentNode.open = open.includes(summary.firstChild.data);
  pane.scrollTop = 0;
}

function move(step) {
  const links = all(".waterfall a");
  links[links.indexOf(current()) + step]?.click();
}

function toggle(button) {
  const id = spanOf(one("a", button.parentNode));
  show(() => {
    const others = (new URL(location.href).searchParams.get("toggled") ?? "").split(",").filter((each) => each && each !== id);
    return { span: id, toggled: [...others, ...("toggles" in button.dataset ? [id] : [])].join() };
  });
}

function fold(expanded) {
  const button = one(`[aria-expanded=${expanded}]`, current().parentNode);
  if (button) toggle(button);
}

on("click", ".waterfall a", (link, event) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (link.matches(".beyond")) show(() => ({ span: spanOf(link) }));
  else choose(link);
});
on("click", ".waterfall [aria-expanded]", toggle);
on("keydown", ".waterfall a", (link, event) => {
  const act = { ArrowDown: () => move(1), ArrowUp: () => move(-1), ArrowLeft: () => fold(true), ArrowRight: () => fold(false) }[event.key];
  if (!act || event.altKey || event.metaKey) return;
  event.preventDefault();
  act();
});

const step = (go) => show(() => ({ go }));
on("click", "[data-go]", ({ dataset }) => step(dataset.go));
on("click", "[data-fold]", ({ dataset }) => show(() => ({ fold: dataset.fold, toggled: null })));
on("submit", "#find", ({ elements: { q } }, event) => {
  event.preventDefault();
  const isNew = () => q.value !== (new URL(location.href).searchParams.get("q") ?? "");
  show(() => (isNew() ? { q: q.value, go: "first-match" } : { go: "next-match" }), { focus: false });
});
on("keydown", "#find input", (input, { key }) => key === "Escape" && current().focus());

keys({
  j: () => move(1),
  k: () => move(-1),
  e: () => step("next-error"),
  E: () => step("previous-error"),
  n: () => step("next-match"),
  N: () => step("previous-match"),
  "/": () => one("#find input").select(),
  l: () => one("#label-span")?.checkVisibility() && one("#label-span").click(),
  L: () => one("#label-trace").checkVisibility() && one("#label-trace").click(),
});
labelling(() => refresh(address({ span: spanOf(current()) }), "waterfall", "scores", "span"));
reveal();
