// A chart's periods are links, with a tooltip, and the arrow keys move between them.

import { on, one } from "./dom.js";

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
