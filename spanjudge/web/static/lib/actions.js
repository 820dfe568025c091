// Buttons and forms that change something. Each acts once, however it is clicked, and shows why it was refused.

import { on, one } from "./dom.js";
import { complain, wordsFor } from "./notices.js";
import { json, send } from "./requests.js";

// The second click of a double click is dropped, whatever it lands on. A button with `data-repeats` takes both.
document.addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest("button:not([data-repeats])")) return;
  event.preventDefault();
  event.stopPropagation();
}, true);

/** Open another page, or this one afresh. Awaited in an action, it keeps the button busy until then. */
export function go(address) {
  if (address) location.href = address;
  else location.reload();
  return new Promise((resolve) => addEventListener("pageshow", resolve, { once: true }));
}

/** `disabled` would throw the keyboard's focus off the button. */
async function whileBusy(button, act, refused) {
  if (button.ariaDisabled) return;
  button.ariaDisabled = "true";
  try {
    await act();
  } catch (error) {
    refused(error);
  }
  button.ariaDisabled = null;
}

/** Call `act(button)` for a click on whatever matches. What it throws shows in a toast. */
export function onAction(selector, act) {
  on("click", selector, (button, event) => {
    event.preventDefault();
    whileBusy(button, () => act(button), complain);
  });
}

/** Call `act(fields, form)` when a form that matches is submitted. What it throws shows in its `[role=alert]`. */
export function onSubmit(selector, act) {
  on("submit", selector, (form, event) => {
    event.preventDefault();
    const notice = one("[role=alert]", form);
    notice.hidden = true;
    whileBusy(event.submitter ?? form, () => act(form.elements, form), (error) => {
      notice.replaceChildren(...wordsFor(error));
      notice.hidden = false;
    });
  });
}

export async function startBackfill(wanted) {
  await go(`/backfills/${(await json("POST", "/v1/backfills", wanted)).id}`);
}

// <button data-send="METHOD /address" data-body="JSON" data-then="/page">
onAction("[data-send]", async ({ dataset: { send: request, body, then } }) => {
  await send(...request.split(" "), body && JSON.parse(body));
  await go(then);
});
on("click", "[data-open]", (button) => one(`#${button.dataset.open}`).showModal());
on("click", "[data-close]", (button) => button.closest("dialog").close());
