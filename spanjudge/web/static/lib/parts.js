// Parts of a page that the server renders on request: slow ones, the rest of long ones, and ones that keep changing.

import { onAction } from "./actions.js";
import { all, one } from "./dom.js";
import { problem } from "./notices.js";
import { html, poll } from "./requests.js";

/** Put HTML from the server in the place of an element, and fill in its own slow parts. */
export function replace(place, markup) {
  const part = document.createRange().createContextualFragment(markup);
  const made = [...part.children];
  place.replaceWith(part);
  loadParts();
  return made;
}

const pageAt = async (address, options) => new DOMParser().parseFromString(await html("GET", address, undefined, options), "text/html");

/** Fill the elements that have these ids with what the page at an address has in them. They stay scrolled as they are. */
export async function refresh(address, ...ids) {
  const page = await pageAt(address);
  for (const id of ids) {
    const shown = one(`#${id}`);
    const { scrollTop } = shown;
    shown.replaceChildren(...page.getElementById(id).childNodes);
    shown.scrollTop = scrollTop;
  }
  loadParts();
}

/** Replace an element with the part at an address, or with the reason why not and a button to try again. */
export async function load(place, address) {
  try {
    replace(place, await html("GET", address));
  } catch (error) {
    const box = problem(error, () => {
      box.replaceWith(place);
      load(place, address);
    });
    place.replaceWith(box);
  }
}

/** Load each `[data-load]`. One inside a closed <details> waits until that is opened. */
export function loadParts() {
  for (const place of all("[data-load]").filter((place) => !place.closest("details:not([open])"))) {
    const address = place.dataset.load;
    delete place.dataset.load;
    load(place, address);
  }
}
document.addEventListener("toggle", loadParts, true);
loadParts();

// <button data-more="/address"> gives way to the part, and so does the `[data-cut]` that it is in, if any.
onAction("[data-more]", async (button) => {
  const place = button.parentNode.closest("[data-cut]") ?? button;
  const [first] = replace(place, await html("GET", button.dataset.more));
  if (first && !first.hasAttribute("tabindex")) first.tabIndex = -1;
  first?.focus({ preventScroll: true });
});

// An element with an id and `data-poll` is kept as this page would now show it, until it comes without that attribute.
// Only the children that changed are replaced, so that a button beside them loses no click or focus.
for (const { id } of all("[data-poll]")) {
  poll(async (options) => {
    const page = await pageAt(location.href, options);
    const [shown, fresh] = [one(`#${id}`), page.getElementById(id)];
    const going = "poll" in fresh.dataset;
    if (!going || fresh.children.length !== shown.children.length) replace(shown, fresh.outerHTML);
    else [...fresh.children].forEach((child, index) => child.isEqualNode(shown.children[index]) || shown.children[index].replaceWith(child));
    return !going;
  }, 400);
}
