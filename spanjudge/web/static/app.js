// What every page does. The server escapes all text; scripts here only ever add text as text.
"use strict";

const one = (selector, root = document) => root.querySelector(selector);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Call `act(element, event)` for events on whatever matches, now or later. */
function on(type, selector, act) {
  document.addEventListener(type, (event) => {
    const found = event.target.closest?.(selector);
    if (found) act(found, event);
  });
}

/** Single keys, except while someone types or a dialog is open. */
function keys(actions) {
  document.addEventListener("keydown", (event) => {
    const typing = event.target.closest("input:not([type=checkbox]), textarea, select, dialog");
    if (typing || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key](event);
  });
}

/** Fetch, and throw the server's own words if it refuses. */
async function send(method, address, body) {
  const json = body === undefined ? {} : { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const response = await fetch(address, { method, ...json }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ detail: `the server answered ${response.status}` }));
  throw new Error(sentence(problem.detail));
}

let toastTimer;
function toast(words, { failed = false, link } = {}) {
  const box = one("#toast");
  box.replaceChildren(words, ...(link ? [element("a", link)] : []));
  box.className = failed ? "bad" : "";
  box.togglePopover(true);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => box.togglePopover(false), failed || link ? 8000 : 1500);
}

const complain = (error) => toast(error.message, { failed: true });
const problem = (error) => element("p", { className: "error", textContent: error.message });

/** Handle a form in script: its button waits, and a refusal shows inside it. */
function onSubmit(form, act) {
  form?.addEventListener("submit", async (event) => {
    event.preventDefault();
    const [button, notice] = [one("button.primary", form), one("[role=alert]", form)];
    [button.disabled, notice.hidden] = [true, true];
    try {
      await act(form.elements);
    } catch (error) {
      Object.assign(notice, { textContent: error.message, hidden: false });
    }
    button.disabled = false;
  });
}

async function startBackfill(wanted) {
  const run = await (await send("POST", "/v1/backfills", wanted)).json();
  location.href = `/backfills/${run.id}`;
}

/** Fill in the slow parts of a page. One inside a closed <details> waits until that is opened. */
function loadParts() {
  for (const place of all("[data-load]").filter((place) => !place.closest("details:not([open])"))) {
    const address = place.dataset.load;
    delete place.dataset.load;
    send("GET", address)
      .then(async (response) => (place.outerHTML = await response.text()))
      .then(loadParts)
      .catch((error) => place.replaceWith(problem(error)));
  }
}
document.addEventListener("toggle", loadParts, true);
loadParts();

/** Keep a running backfill's card current, and leave the empty page once there is a project. */
async function refresh() {
  const [running, waiting] = [one("[data-poll]"), one("[data-await]")];
  if (!running && !waiting) return;
  try {
    const response = await send("GET", running ? location.href : waiting.dataset.await);
    if (waiting && (await response.json()).data.length) return location.reload();
    if (running) {
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById(running.id);
      // While it runs its buttons stay, so that no click or focus is lost.
      if ("poll" in fresh.dataset) all(".padded", fresh).forEach((part, index) => all(".padded", running)[index]?.replaceWith(part));
      else running.replaceWith(fresh);
    }
  } catch (error) {
    return complain(error);
  }
  setTimeout(refresh, running ? 400 : 2000);
}
refresh();

on("click", "#theme", () => {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = dark ? "light" : "dark";
});

on("click", "[data-send]", async (button) => {
  const { send: request, body, then } = button.dataset;
  button.disabled = true;
  try {
    await send(...request.split(" "), body && JSON.parse(body));
    if (then) location.href = then;
    else location.reload();
  } catch (error) {
    complain(error);
    button.disabled = false;
  }
});

on("click", "[data-open]", (button) => one(`#${button.dataset.open}`).showModal());
on("click", "[data-close]", (button) => button.closest("dialog").close());
on("click", "[data-copy]", (text) => {
  if (getSelection().isCollapsed) navigator.clipboard?.writeText(text.textContent).then(() => toast("Copied"), complain);
});
on("change", "[data-submit], [data-range]", ({ form }) => {
  form.elements.until?.remove();
  form.requestSubmit();
});

const closeMenus = (except) => all(".menu[open]").forEach((menu) => (menu.open = menu.contains(except)));
document.addEventListener("click", (event) => closeMenus(event.target));
document.addEventListener("keydown", (event) => event.key === "Escape" && closeMenus(null));

onSubmit(one("[data-backfill]"), ({ since, sample }) =>
  startBackfill({ monitor: since.form.dataset.backfill, since: since.value || null, sample: sample.value / 100 }),
);

// A chart's periods are links, with a tooltip, and the arrow keys move between them.
function showTip(link) {
  const [tip, box] = [one("#tip"), link.getBoundingClientRect()];
  Object.assign(tip, { textContent: link.getAttribute("aria-label"), hidden: false });
  const fits = box.right + tip.offsetWidth + 16 < innerWidth;
  tip.style.left = `${fits ? box.right + 8 : box.left - tip.offsetWidth - 8}px`;
  tip.style.top = `${box.top}px`;
}
for (const type of ["mouseover", "focusin"]) on(type, "[data-tip]", showTip);
for (const type of ["mouseout", "focusout"]) on(type, "[data-tip]", () => (one("#tip").hidden = true));
on("keydown", "[data-tip]", (link, { key }) => {
  const next = { ArrowLeft: link.previousElementSibling, ArrowRight: link.nextElementSibling }[key];
  if (next?.matches("[data-tip]")) next.focus();
});

// Safari brings a page back from memory even if it was told not to store it, and its reader may have logged out since.
addEventListener("pageshow", ({ persisted }) => persisted && one("[action='/logout']") && location.reload());
