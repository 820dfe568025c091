// A request that waits for a judge: it says so, counts the seconds, and can be cancelled.

import { element } from "./dom.js";
import { html } from "./requests.js";

/** Post while `place` shows the wait. Gives the reply, or null if it was cancelled, by its button or by `signal`. */
export async function awaitJudge(place, address, body, signal) {
  const [cancelling, started, before] = [new AbortController(), Date.now(), document.activeElement];
  const seconds = element("span", { className: "muted", ariaHidden: "true" });
  const cancel = element("button", { type: "button", className: "button small", onclick: () => cancelling.abort() }, "Cancel");
  const words = element("span", { className: "state busy", role: "status" }, "Waiting for the judge");
  const notice = element("p", { className: "actions" }, words, seconds, cancel);
  const ticking = setInterval(() => (seconds.textContent = `${Math.round((Date.now() - started) / 1000)} s`), 1000);
  signal?.addEventListener("abort", () => cancelling.abort());
  place.append(notice);
  try {
    return await html("POST", address, body, { signal: cancelling.signal });
  } catch (error) {
    if (error.name === "AbortError") return null;
    throw error;
  } finally {
    clearInterval(ticking);
    if (document.activeElement === cancel) before.focus();
    notice.remove();
  }
}
