// Previews, tries and saves the form's monitor, and keeps what was typed until it is saved.

import { draft, fields, form, monitor, restore, saved, selection } from "./evaluator_form.js";
import { go, onAction, onSubmit, startBackfill } from "./lib/actions.js";
import { element, on, one } from "./lib/dom.js";
import { problem } from "./lib/notices.js";
import { html, json } from "./lib/requests.js";
import { awaitJudge } from "./lib/waiting.js";

const DRAFT = `draft ${location.search}`;

const pane = one("#preview");
let base = saved && { name: saved.name, revision: saved.revision }; // the stored monitor that this is an edit of
let edits = new AbortController(); // aborted by the next edit

function reach() {
  if (fields.when.value === "selection") return { where: selection };
  return { since: fields.since.value || null, until: fields.since.selectedOptions[0]?.dataset.until || null };
}

/** The server names a mistake by its place in the request, of which the form shows only the last part. */
function inPlainWords(error) {
  const words = error.message.replace(/^(monitor|evaluator|body)(\.evaluator)?(: |\.)/i, "");
  if (error.status) error.message = words.charAt(0).toUpperCase() + words.slice(1);
  return error;
}

function whatIsWrong(field) {
  const name = field.labels[0].firstChild.data;
  return field.validity.valueMissing ? `Fill in “${name}” to see it on real spans.` : `${name}: ${field.title || field.validationMessage}`;
}

// One request at a time; if another was asked for meanwhile, it goes next.
let [previewing, wanted, timer] = [null, false, null];
async function previewLatest() {
  pane.ariaBusy = true;
  while (wanted) {
    wanted = false;
    try {
      const invalid = one(":is(input, textarea):invalid", form);
      if (invalid) pane.replaceChildren(element("p", { className: "muted", textContent: whatIsWrong(invalid) }));
      else pane.innerHTML = await html("POST", "/parts/preview", { monitor: monitor(), ...reach() });
    } catch (error) {
      pane.replaceChildren(problem(inPlainWords(error), preview));
    }
  }
  pane.ariaBusy = false;
}

function preview() {
  wanted = true;
  previewing ??= previewLatest().finally(() => (previewing = null));
}

onAction("#try", async () => {
  if (!form.reportValidity()) return;
  clearTimeout(timer);
  const { signal } = edits;
  const markup = await awaitJudge(one("#waiting"), "/parts/preview", { monitor: monitor(), ...reach(), run: true }, signal).catch((error) => {
    throw inPlainWords(error);
  });
  await previewing;
  if (markup && !signal.aborted) pane.innerHTML = markup;
  else preview();
});

const keepDraft = () => (sessionStorage[DRAFT] = JSON.stringify({ base, ...draft() }));
const dropDraft = () => sessionStorage.removeItem(DRAFT);
on("click", "[data-discard]", dropDraft);

form.addEventListener("input", ({ target }) => {
  keepDraft();
  edits.abort();
  edits = new AbortController();
  clearTimeout(timer);
  timer = setTimeout(preview, target.type === "radio" ? 0 : 600);
});

/** After someone else's edit, this shows what would be overwritten. Only then does saving again go through. */
async function save(made) {
  if (base?.name !== made.name) return json("POST", "/v1/monitors", made);
  try {
    return await json("PUT", `/v1/monitors/${made.name}`, { ...made, revision: base.revision });
  } catch (error) {
    if (error.status === 409) {
      one("#conflict").innerHTML = await html("POST", "/parts/conflict", made);
      base.revision = one("[data-revision]").dataset.revision || null;
    }
    throw error;
  }
}

onSubmit("#evaluator", async () => {
  one("#conflict").replaceChildren();
  const when = fields.when.value;
  const { name, revision } = await save(monitor()).catch((error) => {
    throw inPlainWords(error);
  });
  base = { name, revision };
  dropDraft();
  if (when === "live" || when === "never") return go(`/monitors/${name}`);
  await startBackfill({ monitor: name, ...reach(), sample: when === "selection" ? 1 : null }).catch((error) => {
    throw Object.assign(error, { message: `${name} was saved, but the run did not start. ${error.message}` });
  });
});

if (DRAFT in sessionStorage) {
  const kept = JSON.parse(sessionStorage[DRAFT]);
  base = kept.base;
  restore(kept);
  one("#restored").hidden = false;
}
if (form.checkVisibility()) preview();
