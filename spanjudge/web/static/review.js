// Labelling: the next card shows at once, while the label is being stored.

import { all, keys, on, one } from "./lib/dom.js";
import { complain } from "./lib/notices.js";
import { send } from "./lib/requests.js";

const reviewer = one("#reviewer");
if (reviewer) {
  reviewer.value = localStorage.reviewer ?? "";
  on("click", "[data-label]", (link, event) => {
    if (!reviewer.reportValidity()) return event.preventDefault();
    const address = new URL(link.href);
    address.searchParams.set("reviewer", (localStorage.reviewer = reviewer.value.trim()));
    link.href = address;
  });
}

const cards = all("[data-target]");
const verdicts = all("[data-verdict]");
const given = new Map();
let at = 0;
let stored = Promise.resolve(); // labels are stored in order, so that a correction wins
let unstored = 0;

async function show(index) {
  at = Math.min(Math.max(index, 0), cards.length);
  if (at === cards.length) {
    await stored;
    if (at === cards.length) location.href = given.size ? location.href : one("#finish").href;
    return;
  }
  cards.forEach((card, place) => (card.hidden = place !== at));
  for (const button of verdicts) button.setAttribute("aria-pressed", given.get(at) === button);
  one("#place").textContent = `${at + 1} of ${cards.length}`;
  one("#labelling progress").value = at;
  scrollTo(0, 0);
}

function label(button) {
  const index = at;
  if (index === cards.length) return;
  const parts = [one("#labelling").dataset.annotation, cards[index].dataset.target, button.dataset.verdict];
  const annotation = Object.assign(...parts.map((part) => JSON.parse(part)));
  given.set(index, button);
  unstored += 1;
  stored = stored
    .then(() => send("POST", "/v1/annotations", { data: [annotation] }))
    .catch((error) => {
      given.delete(index);
      complain(Object.assign(error, { message: `That label was not stored. ${error.message}` }));
      show(Math.min(index, at));
    })
    .finally(() => (unstored -= 1));
  show(index + 1);
}

if (cards.length) {
  on("click", "[data-verdict]", label);
  on("click", "[data-move]", (button) => show(at + Number(button.dataset.move)));
  on("click", "#finish", async (link, event) => {
    event.preventDefault();
    await stored;
    location.href = link.href;
  });
  addEventListener("beforeunload", (event) => unstored && event.preventDefault());
  const numbers = verdicts.slice(0, 9).map((button, index) => [index + 1, (event) => event.repeat || label(button)]);
  keys({ ...Object.fromEntries(numbers), ArrowLeft: () => show(at - 1), ArrowRight: () => show(at + 1) });
  show(0);
}
