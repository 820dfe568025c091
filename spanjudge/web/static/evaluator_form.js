// The form of an evaluator: which parts show, and how it turns into a monitor as the API takes it, and back.

import { all, element, on, one } from "./lib/dom.js";

export const form = one("#evaluator");
export const fields = form.elements;
export const selection = form.dataset.selection;
export const saved = JSON.parse(form.dataset.saved);
const usualScope = fields.scope.value;
const touched = new Set(saved ? ["monitor", "scope"] : []); // what the user set is not suggested anew
const mapping = { ...saved?.evaluator.input_mapping };
const controls = all("input, select, textarea", form); // those that are there from the start

const builtIn = () => one("[name=use]:checked");
const options = () => all("[data-option]:enabled");
const usesJudge = () => fields.way.value !== "built_in" || builtIn().dataset.kind === "llm";
const keyOf = (control) => control.name || controls.indexOf(control);
const percent = (share) => Number((share * 100).toPrecision(10));
const lines = (text) => text.split("\n").map((line) => line.trim()).filter(Boolean);

function inputs() {
  if (fields.way.value === "built_in") return builtIn().dataset.inputs.split(" ");
  if (fields.way.value === "criteria") return ["output"];
  return [...new Set([...fields.prompt.value.matchAll(/{{[{#^&]?\s*([A-Za-z_]\w*)/g)].map((match) => match[1]))];
}

function optionValue(input) {
  const { type, option } = input.dataset;
  if (type === "object") {
    try {
      return JSON.parse(input.value);
    } catch (error) {
      throw new Error(`The ${option} is not valid JSON: ${error.message}`);
    }
  }
  return { boolean: input.checked, number: Number(input.value), integer: Number(input.value), array: lines(input.value) }[type] ?? input.value;
}

function choices() {
  if (saved?.evaluator.choices && !touched.has("choices")) return saved.evaluator.choices;
  const pairs = lines(fields.choices.value).map((line) => {
    const match = line.match(/^(.+?)\s*[:=]\s*(-?\d*\.?\d+)$/);
    if (!match) throw new Error(`Write each label with its score, as in “helpful: 1”, not “${line}”.`);
    return [match[1], Number(match[2])];
  });
  const folded = pairs.map(([label]) => label.toLowerCase());
  const twice = pairs.find((_, index) => folded.indexOf(folded[index]) < index);
  if (twice) throw new Error(`The label “${twice[0]}” is there twice.`);
  return Object.fromEntries(pairs);
}

function evaluator() {
  const way = fields.way.value;
  const spec =
    way === "prompt"
      ? { messages: [{ role: "user", content: fields.prompt.value }], choices: choices(), optimization_direction: fields.direction.value }
      : { use: way === "criteria" ? way : builtIn().value };
  for (const input of options().filter((input) => input.value)) spec[input.dataset.option] = optionValue(input);
  // What the API can set and the form cannot show outlives an edit.
  if (way === "prompt" && saved?.evaluator.messages && !touched.has("prompt")) spec.messages = saved.evaluator.messages;
  if (saved && saved.evaluator.use === spec.use) {
    for (const { dataset } of options().filter((input) => !touched.has(keyOf(input)))) spec[dataset.option] = saved.evaluator[dataset.option];
    for (const key of ["direction", ...(spec.use ? [] : ["description", "inputs"])]) spec[key] = saved.evaluator[key];
  }
  if (usesJudge()) spec.judge = fields.judge.value;
  const mapped = inputs().filter((name) => mapping[name]).map((name) => [name, mapping[name]]);
  if (mapped.length) spec.input_mapping = Object.fromEntries(mapped);
  return spec;
}

// Rules and alerts are lists of entries. An entry keeps, as `rest`, what the API can set and the form cannot show.

const entryFields = (entry) => all("[data-key]", entry);
const entries = (list) =>
  all(`#${list} .entry`).map((entry) => ({ rest: entry.rest, ...Object.fromEntries(entryFields(entry).map((each) => [each.dataset.key, each.value])) }));

function addEntry(list, values = {}) {
  const entry = Object.assign(one(`#${list}-entry`).content.firstElementChild.cloneNode(true), { rest: values.rest });
  for (const field of entryFields(entry).filter((each) => each.dataset.key in values)) {
    const value = values[field.dataset.key];
    if (field.options && ![...field.options].some((option) => option.value === value)) field.add(new Option(value));
    field.value = value;
  }
  one(`#${list}`).append(entry);
  entry.closest("details").open = true;
  return entry;
}

function setEntries(list, values) {
  one(`#${list}`).replaceChildren();
  for (const each of values) addEntry(list, each);
}

function alertOf({ rule, limit, webhook, rest }) {
  const isNumber = Number.isFinite(Number(limit));
  return { ...rest, [rule]: isNumber ? Number(limit) : limit.trim(), ...(webhook && { webhook }) };
}

function entryOf({ webhook, ...alert }) {
  const rule = all("[data-example]", one("#alerts-entry").content).find(({ value }) => (alert[value] ?? null) !== null).value;
  const { [rule]: limit, ...rest } = alert;
  return { rule, limit, webhook: webhook ?? "", rest };
}

export function monitor() {
  const when = fields.when.value;
  const live = when === "live" || (when === "history" && Boolean(saved?.live));
  const { monitor: name, scope, where, sample } = fields;
  return {
    name: name.value,
    evaluator: evaluator(),
    scope: scope.value,
    where: where.value || null,
    sample: saved && !touched.has("sample") ? saved.sample : sample.value / 100,
    oversample: entries("rules").map((rule) => ({ where: rule.where, sample: rule.sample / 100 })),
    adaptive: fields.adaptive.checked,
    alerts: entries("alerts").map(alertOf),
    live,
  };
}

function freeName() {
  const words = { built_in: builtIn().value, criteria: one("[data-option=criteria]").value, prompt: "my_judge" }[fields.way.value];
  const stem = words.toLowerCase().replace(/[^a-z0-9]+/g, "_").replace(/^[^a-z]+|_$/g, "").slice(0, 40) || "criteria";
  const taken = JSON.parse(form.dataset.taken);
  let name = stem;
  for (let number = 2; taken.includes(name); number += 1) name = `${stem}_${number}`;
  return name;
}

/** Show the parts that belong to the choices made, and suggest what suits them. */
function arrange() {
  for (const part of all("[data-way]")) part.hidden = part.disabled = part.dataset.way !== fields.way.value;
  for (const part of all("[data-use]")) part.hidden = part.disabled = part.dataset.use !== builtIn().value;
  one("#judge").hidden = !usesJudge();
  one("#save").textContent = { live: "Save and start", never: "Save" }[fields.when.value] ?? "Save and run";
  for (const rule of all("[data-key=rule]")) one("[data-key=limit]", rule.closest(".entry")).placeholder = rule.selectedOptions[0].dataset.example;
  const names = inputs();
  if (!touched.has("monitor")) fields.monitor.value = freeName();
  if (!touched.has("scope")) {
    fields.scope.value = names.includes("document") ? "document" : names.includes("conversation") && !selection ? "session" : usualScope;
  }
  const rows = one("#mapping");
  if (rows.dataset.names === names.join()) return;
  rows.dataset.names = names.join();
  rows.replaceChildren(...names.map(mappingRow));
}

function mappingRow(name) {
  const input = element("input", { className: "code", placeholder: name, value: mapping[name] ?? "", spellcheck: false });
  input.setAttribute("list", "fields");
  input.addEventListener("input", () => (mapping[name] = input.value.trim()));
  const row = element("label");
  row.append(element("code", { textContent: name }), input);
  return row;
}

function fillIn({ name, evaluator: spec, scope, where, sample, oversample, adaptive, alerts }) {
  fields.way.value = spec.messages ? "prompt" : spec.use === "criteria" ? "criteria" : "built_in";
  fields.use.value = spec.use;
  [fields.monitor.value, fields.scope.value, fields.where.value] = [name, scope, where ?? ""];
  fields.sample.value = percent(sample);
  one("#sampling").open = fields.adaptive.checked = adaptive;
  setEntries("rules", oversample.map((rule) => ({ ...rule, sample: percent(rule.sample) })));
  setEntries("alerts", alerts.map(entryOf));
  if (spec.judge) fields.judge.value = spec.judge;
  if (spec.messages) {
    fields.prompt.value = spec.messages.map((message) => message.content).join("\n\n");
    fields.choices.value = (Array.isArray(spec.choices) ? spec.choices : Object.entries(spec.choices).map((pair) => pair.join(": "))).join("\n");
    fields.direction.value = spec.optimization_direction ?? "maximize";
  }
  arrange();
  for (const input of options().filter((input) => input.dataset.option in spec)) {
    const [value, type] = [spec[input.dataset.option], input.dataset.type];
    if (type === "boolean") input.checked = value;
    else input.value = type === "array" ? value.join("\n") : type === "object" ? JSON.stringify(value, null, 2) : value;
  }
}

const isTicked = (control) => ["checkbox", "radio"].includes(control.type);
const draftKey = (control) => [control.name, control.closest("[data-use]")?.dataset.use, control.dataset.option, isTicked(control) && control.value].join();

/** All that has been typed, as plain data for `restore`. */
export function draft() {
  const values = Object.fromEntries(controls.map((control) => [draftKey(control), isTicked(control) ? control.checked : control.value]));
  return { values, touched: [...touched], mapping, rules: entries("rules"), alerts: entries("alerts") };
}

export function restore({ values, rules, alerts, ...rest }) {
  for (const control of controls.filter((each) => draftKey(each) in values)) control[isTicked(control) ? "checked" : "value"] = values[draftKey(control)];
  for (const key of rest.touched) touched.add(key);
  Object.assign(mapping, rest.mapping);
  delete one("#mapping").dataset.names;
  setEntries("rules", rules);
  setEntries("alerts", alerts);
  arrange();
}

const announceEdit = () => form.dispatchEvent(new Event("input"));
on("click", "[data-add]", (button) => {
  entryFields(addEntry(button.dataset.add))[0].focus();
  announceEdit();
});
on("click", "[data-remove]", (button) => {
  one("[data-add]", button.closest("details")).focus();
  button.closest(".entry").remove();
  announceEdit();
});
form.addEventListener("input", ({ target }) => {
  touched.add(keyOf(target));
  arrange();
});
// A browser cannot point at a field that is folded away.
form.addEventListener("invalid", ({ target }) => target.closest("details")?.setAttribute("open", ""), true);

if (saved) fillIn(saved);
arrange();
