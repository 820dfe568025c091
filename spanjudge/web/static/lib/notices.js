// How a page says that something worked, or why it did not.

import { element, one } from "./dom.js";

/** An error's words, and after an ended login the way back in. Another tab keeps what was typed on this page. */
export function wordsFor(error) {
  if (error.status !== 401) return [error.message];
  const href = `/login?${new URLSearchParams({ next: location.pathname + location.search })}`;
  return [`${error.message} `, element("a", { href, target: "_blank" }, "Log in")];
}

/** What stands in for a part that failed. Given `retry`, it has a button that calls it. */
export function problem(error, retry) {
  const box = element("p", { className: "error", role: "alert" }, ...wordsFor(error));
  if (retry) box.append(element("button", { type: "button", className: "button small", onclick: retry }, "Try again"));
  return box;
}

let timer;
function show(className, contents, forMs) {
  const box = one("#toast");
  box.replaceChildren(...contents);
  box.className = className;
  box.togglePopover(true);
  clearTimeout(timer);
  timer = setTimeout(() => box.togglePopover(false), forMs);
}

export const toast = (words, { link } = {}) => show("", link ? [words, element("a", link)] : [words], link ? 8000 : 2000);
export const complain = (error) => show("bad", wordsFor(error), 15_000);

/** Say that the page is out of date, for this error, until called without one. */
export function markStale(error, { retrying = true } = {}) {
  const banner = one("#stale");
  const words = error ? `This page is not up to date${retrying ? ", and keeps trying" : ""}. ` : "";
  banner.hidden = !error;
  if (banner.dataset.said === words + error?.message) return; // so that its link keeps the focus
  banner.dataset.said = words + error?.message;
  banner.replaceChildren(words, ...(error ? wordsFor(error) : []));
}
