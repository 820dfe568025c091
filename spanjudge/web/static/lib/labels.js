// Adding, changing and removing a label on the page of what it is about.

import { onSubmit } from "./actions.js";
import { element, on, one } from "./dom.js";
import { complain, toast } from "./notices.js";
import { send } from "./requests.js";

const form = one("#label form");
const fields = form.elements;
const { picked } = form.dataset;
const names = JSON.parse(form.dataset.names);
let target; // its scope and ids, and of a stored label also the name and identifier

const suggest = (list, values) => one(list).replaceChildren(...values.map((value) => element("option", { value })));
const suggestLabels = () => suggest("#label-choices", new Map(Object.entries(names[target.scope] ?? {})).get(fields.subject.value) ?? []);

function edit({ label, score, explanation, ...rest }) {
  target = rest;
  const stored = "name" in target;
  one("#label h2").textContent = stored ? "Change the label" : `Label the ${target.scope}`;
  one("[role=alert]", form).hidden = true;
  fields.subject.value = target.name ?? sessionStorage[`label ${target.scope}`] ?? "";
  fields.reviewer.value = target.identifier?.slice(picked.length) ?? localStorage.reviewer ?? "";
  fields.subject.readOnly = fields.reviewer.readOnly = stored;
  [fields.label.value, fields.score.value, fields.note.value] = [label ?? "", score ?? "", explanation ?? ""];
  suggest("#label-names", Object.keys(names[target.scope] ?? {}));
  suggestLabels();
  one("#label").showModal();
  (fields.subject.value ? fields.label : fields.subject).focus();
}

async function save({ subject, reviewer, label, score, note }) {
  const said = { label: label.value.trim() || null, score: score.value ? Number(score.value) : null, explanation: note.value.trim() || null };
  if (Object.values(said).every((value) => value === null)) throw new Error("Give a label, a score or a note.");
  const own = { name: subject.value.trim(), identifier: picked + reviewer.value.trim().toLowerCase(), annotator: "human" };
  await send("POST", "/v1/annotations", { data: [{ ...own, ...target, ...said }] });
  if (!target.name) [localStorage.reviewer, sessionStorage[`label ${target.scope}`]] = [reviewer.value.trim(), own.name];
}

function remove() {
  const { scope, label, score, explanation, ...which } = target;
  return send("DELETE", `/v1/annotations?${new URLSearchParams({ ...which, annotator: "human" })}`);
}

/** Make the page's label buttons work. `refresh()` shows the page's labels afresh. */
export function labelling(refresh) {
  for (const [dialog, act, done] of [["#label", save, "Saved."], ["#unlabel", remove, "Removed."]]) {
    onSubmit(`${dialog} form`, async (given) => {
      await act(given);
      one(dialog).close();
      toast(done);
      await refresh().catch(complain);
      one(`#label-${target.scope}`)?.focus();
    });
  }
  on("click", "[data-add-label]", ({ dataset }) => edit(JSON.parse(dataset.addLabel)));
  on("click", "[data-change-label]", (button) => edit(JSON.parse(button.parentNode.dataset.stored)));
  on("click", "[data-remove-label]", (button) => {
    target = JSON.parse(button.parentNode.dataset.stored);
    one("#unlabel h2").textContent = `Remove “${target.name}” by ${target.identifier.slice(picked.length)}?`;
    one("#unlabel [role=alert]").hidden = true;
    one("#unlabel").showModal();
  });
  fields.subject.addEventListener("input", suggestLabels);
  fields.note.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => key === "Enter" && (ctrlKey || metaKey) && one(".primary", form).click());
}
