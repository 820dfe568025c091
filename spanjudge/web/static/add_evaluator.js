// Turns the form into a monitor as the API takes it, and keeps its preview current.

import { go, onSubmit, startBackfill } from "./lib/actions.js";
import { all, element, on, one } from "./lib/dom.js";
import { problem } from "./lib/notices.js";
import { html, send } from "./lib/requests.js";

const form = one("#evaluator");
const fields = form.elements;
const selection = form.dataset.selection;
const saved = JSON.parse(form.dataset.saved);
const usualScope = fields.scope.value;
const touched = new Set(saved ? ["monitor", "scope"] : []); // what the user set is not suggested anew
const mapping = { ...saved?.evaluator.input_mapping };
let created = saved?.name;

const builtIn = () => one("[name=use]:checked");
const options = () => all("[data-option]:enabled");
const usesJudge = () => fields.way.value !== "built_in" || builtIn().dataset.kind === "llm";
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
    for (const { dataset } of options().filter((input) => !touched.has(input))) spec[dataset.option] = saved.evaluator[dataset.option];
    for (const key of ["direction", ...(spec.use ? [] : ["description", "inputs"])]) spec[key] = saved.evaluator[key];
  }
  if (usesJudge()) spec.judge = fields.judge.value;
  const mapped = inputs().filter((name) => mapping[name]).map((name) => [name, mapping[name]]);
  if (mapped.length) spec.input_mapping = Object.fromEntries(mapped);
  return spec;
}

function monitor() {
  const when = fields.when.value;
  const live = when === "live" || (when === "history" && Boolean(saved?.live));
  const { monitor: name, scope, where, sample } = fields;
  return { name: name.value, evaluator: evaluator(), scope: scope.value, where: where.value || null, sample: sample.value / 100, live };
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

function fillIn({ name, evaluator: spec, scope, where, sample }) {
  fields.way.value = spec.messages ? "prompt" : spec.use === "criteria" ? "criteria" : "built_in";
  fields.use.value = spec.use;
  [fields.monitor.value, fields.scope.value, fields.where.value] = [name, scope, where ?? ""];
  fields.sample.value = Number((sample * 100).toPrecision(10));
  if (spec.judge) fields.judge.value = spec.judge;
  if (spec.messages) {
    fields.prompt.value = spec.messages.map((message) => message.content).join("\n\n");
    fields.choices.value = Object.entries(spec.choices).map((pair) => pair.join(": ")).join("\n");
    fields.direction.value = spec.optimization_direction ?? "maximize";
  }
  arrange();
  for (const input of options().filter((input) => input.dataset.option in spec)) {
    const [value, type] = [spec[input.dataset.option], input.dataset.type];
    if (type === "boolean") input.checked = value;
    else input.value = type === "array" ? value.join("\n") : type === "object" ? JSON.stringify(value, null, 2) : value;
  }
}

const reach = () => (fields.when.value === "selection" ? { where: selection } : { since: fields.since.value || null });

// One request at a time; whatever was asked for meanwhile goes next.
let [previewing, wanted, timer] = [false, null, null];
async function preview(run) {
  clearTimeout(timer);
  wanted = { run };
  if (previewing) return;
  const pane = one("#preview");
  previewing = pane.ariaBusy = true;
  while (wanted) {
    const asked = wanted;
    wanted = null;
    try {
      const missing = one(":is(input, textarea):invalid", form)?.labels[0].firstChild.data;
      if (missing) pane.replaceChildren(element("p", { className: "muted", textContent: `Fill in “${missing}” to see it on real spans.` }));
      else pane.innerHTML = await html("POST", "/parts/preview", { monitor: monitor(), ...reach(), ...asked });
    } catch (error) {
      pane.replaceChildren(problem(error, () => preview(asked.run)));
    }
  }
  previewing = pane.ariaBusy = false;
}

form.addEventListener("input", ({ target }) => {
  touched.add(target.name || target);
  arrange();
  clearTimeout(timer);
  timer = setTimeout(() => preview(false), target.type === "radio" ? 0 : 600);
});
on("click", "#try", () => form.reportValidity() && preview(true));

onSubmit("#evaluator", async () => {
  const [made, when] = [monitor(), fields.when.value];
  if (created === made.name) await send("PUT", `/v1/monitors/${made.name}`, made);
  else await send("POST", "/v1/monitors", made);
  created = made.name;
  if (when === "live" || when === "never") await go(`/monitors/${made.name}`);
  else await startBackfill({ monitor: made.name, ...reach(), sample: when === "selection" ? 1 : null });
});

if (saved) fillIn(saved);
arrange();
preview(false);
