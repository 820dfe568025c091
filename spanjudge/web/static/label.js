// Labelling: the next card shows at once. A label is kept until it is stored, and the page is not left before that.

import { go, onAction } from "./lib/actions.js";
import { all, keys, on, one, plural } from "./lib/dom.js";
import { problem } from "./lib/notices.js";
import { send } from "./lib/requests.js";

const TIMEOUT_MS = 20_000;

const round = one("#labelling");
const cards = all("[data-target]");
const verdicts = all("[data-verdict]");
const given = new Map(); // each card's button
const unstored = new Map(); // each card's annotation
let at = 0;
let storing = Promise.resolve(); // one request at a time, so that a correction wins

const note = (card) => one("textarea", card);

/** Send all that is not stored yet. Resolves to whether all is stored. */
function store() {
  storing = storing.then(async () => {
    const sent = [...unstored];
    try {
      const data = sent.map(([, annotation]) => annotation);
      if (data.length) await send("POST", "/v1/annotations", { data }, { signal: AbortSignal.timeout(TIMEOUT_MS) });
      for (const [card, annotation] of sent) if (unstored.get(card) === annotation) unstored.delete(card);
      one("#unstored").replaceChildren();
    } catch (error) {
      error.message = `${plural(unstored.size, "label")} not stored yet. ${error.message}`;
      one("#unstored").replaceChildren(problem(error, store));
    }
    return !unstored.size;
  });
  return storing;
}

function keep(card) {
  const parts = [round.dataset.annotation, card.dataset.target, given.get(card).dataset.verdict].map((part) => JSON.parse(part));
  unstored.set(card, Object.assign(...parts, { explanation: note(card).value.trim() || null, metadata: JSON.parse(card.dataset.metadata) }));
  store();
}

const leave = async (address) => (await store()) && go(address);

function show(index) {
  if (index < cards.length) at = Math.max(index, 0);
  else leave(round.dataset.next);
  cards.forEach((card, place) => (card.hidden = place !== at));
  for (const button of verdicts) button.ariaPressed = String(given.get(cards[at]) === button);
  one("#place").textContent = `${at + 1} of ${cards.length}`;
  one("progress", round).value = at;
  scrollTo(0, 0);
}

function label(button) {
  if (!button.checkVisibility()) return; // the token may only read
  given.set(cards[at], button);
  keep(cards[at]);
  show(at + 1);
}

on("click", "[data-verdict]", label);
on("click", "[data-move]", (button) => show(at + Number(button.dataset.move)));
on("change", "[data-target]", (card) => given.has(card) && keep(card));
on("keydown", "[data-target] textarea", (box, event) => {
  if (event.isComposing || !(event.key === "Escape" || (event.key === "Enter" && !event.shiftKey))) return;
  event.preventDefault();
  box.blur();
});
onAction("[data-leave]", (link) => leave(link.href));
addEventListener("beforeunload", (event) => unstored.size && event.preventDefault());

const numbers = verdicts.slice(0, 9).map((button, index) => [index + 1, (event) => event.repeat || label(button)]);
keys({ ...Object.fromEntries(numbers), n: () => note(cards[at]).focus(), ArrowLeft: () => show(at - 1), ArrowRight: () => show(at + 1) });
show(0);
