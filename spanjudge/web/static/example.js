// Editing one example. Only the fields that were changed are sent.

import { go, onSubmit } from "./lib/actions.js";
import { one } from "./lib/dom.js";
import { load } from "./lib/parts.js";
import { operate } from "./lib/requests.js";

const form = one("#example");
const { name, id, then } = form.dataset;
const FIELDS = ["input", "expected", "metadata"];

/** As JSON text. Parsing it here would round a long number. */
function asJson(field, text, isJson) {
  if (!text.trim()) return field === "metadata" ? "{}" : "null";
  return isJson === false ? JSON.stringify(text) : text;
}

const written = (field) => asJson(field, form.elements[field].value, form.elements[`${field}_json`]?.checked);
// As the server sent it: someone may have typed before this script came.
const original = (field) => asJson(field, form.elements[field].defaultValue, form.elements[`${field}_json`]?.defaultChecked);
const changed = () => FIELDS.filter((field) => written(field) !== original(field));

function member(field) {
  try {
    JSON.parse(written(field));
  } catch (error) {
    throw new Error(`The ${field} is not valid JSON: ${error.message}`);
  }
  if (field === "metadata" && !written(field).trim().startsWith("{")) throw new Error("The metadata must be a JSON object.");
  return `"${field}": ${written(field)}`;
}

const warn = (event) => changed().length && event.preventDefault();
addEventListener("beforeunload", warn);

onSubmit("#example", async () => {
  const members = [...(id === undefined ? [] : [`"id": ${JSON.stringify(id)}`]), ...changed().map(member)];
  const basedOn = one("#theirs")?.dataset.version ?? form.dataset.version;
  const body = `{"name": ${JSON.stringify(name)}, "based_on": ${basedOn}, "examples": [{${members.join(", ")}}]}`;
  try {
    await operate("datasets/edit", new Blob([body], { type: "application/json" }));
  } catch (error) {
    if (error.status === 409 && id && one("#theirs")) await load(one("#theirs"), `/parts/example?${new URLSearchParams({ dataset: name, id })}`);
    throw error;
  }
  removeEventListener("beforeunload", warn);
  await go(then);
});
