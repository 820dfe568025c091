// What the pages that add to a dataset share.

import { plural } from "./dom.js";
import { toast } from "./notices.js";

/** A browser would take the names `.` and `..` for steps in the path. */
export const datasetPage = (name) => (/^\.\.?$/.test(name) ? `/datasets/?name=${name}` : `/datasets/${encodeURIComponent(name)}`);

export function reportAddition(done) {
  const words = [`Added ${plural(done.added, "example")}.`];
  if (done.unchanged) words.push(`${done.unchanged} already there.`);
  if (done.without_input) words.push(`${done.without_input} had no input.`);
  toast(words.join(" "), { link: done.version && { href: datasetPage(done.dataset), textContent: "Open the dataset" } });
}
