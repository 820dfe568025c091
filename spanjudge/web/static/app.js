// What every page does. A page's own script is static/NAME.js, and takes what it shares with others from lib/.

import "./lib/parts.js";
import "./lib/range.js";
import "./lib/tips.js";
import { go } from "./lib/actions.js";
import { all, on, one } from "./lib/dom.js";
import { complain, toast } from "./lib/notices.js";
import { json, poll } from "./lib/requests.js";

// The empty first page is left as soon as there is a project.
for (const { dataset } of all("[data-await]")) {
  poll(async (options) => (await json("GET", dataset.await, undefined, options)).data.length && go(), 2000);
}

on("click", "#theme", () => {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = dark ? "light" : "dark";
});

on("click", "button.raw", (button) => {
  button.ariaPressed = button.ariaPressed !== "true";
  for (const form of all(":scope > .text", button.parentNode)) form.hidden = !form.hidden;
});

on("click", "[data-copy]", (text) => {
  if (getSelection().isCollapsed) navigator.clipboard?.writeText(text.textContent).then(() => toast("Copied"), complain);
});
on("change", "[data-submit]", ({ form }) => form.requestSubmit());

const closeMenus = (except) => all(".menu[open]").forEach((menu) => (menu.open = menu.contains(except)));
document.addEventListener("click", (event) => closeMenus(event.target));
document.addEventListener("keydown", (event) => event.key === "Escape" && closeMenus(null));

// Safari brings a page back from memory even if it was told not to store it, and its reader may have logged out since.
addEventListener("pageshow", ({ persisted }) => persisted && one("[action='/logout']") && location.reload());
