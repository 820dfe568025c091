// The pages of Review but for the labelling itself: who the reviewer is, corrections, and improving a prompt.

import { go, onSubmit } from "./lib/actions.js";
import { all, on, one } from "./lib/dom.js";
import { toast } from "./lib/notices.js";
import { send } from "./lib/requests.js";
import { awaitJudge } from "./lib/waiting.js";

function withReviewer(href) {
  const address = new URL(href);
  address.searchParams.set("reviewer", localStorage.reviewer ?? "");
  return address;
}

const unnamed = all("[data-as-reviewer]").filter((link) => !new URL(link.href).searchParams.get("reviewer"));
const nameLinks = () => unnamed.forEach((link) => (link.href = withReviewer(link.href)));
nameLinks();

if (one("#reviewer")) one("#reviewer").value = localStorage.reviewer ?? "";
on("input", "#reviewer", (input) => {
  localStorage.reviewer = input.value.trim();
  nameLinks();
});
onSubmit("#who", () => go(withReviewer(location.href)));

onSubmit("form.correction", async ({ verdict, note }, form) => {
  const label = { ...JSON.parse(form.dataset.annotation), ...JSON.parse(verdict.value), explanation: note.value.trim() || null };
  await send("POST", "/v1/annotations", { data: [label] });
  toast("Saved");
});

onSubmit("#align", async ({ max_usd: most }, form) => {
  const wanted = { evaluator: form.dataset.evaluator, max_usd: most.value ? Number(most.value) : null };
  const markup = await awaitJudge(one("#waiting"), "/parts/alignment", wanted);
  if (markup) one("#alignment").innerHTML = markup;
});
