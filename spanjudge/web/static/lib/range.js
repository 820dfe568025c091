// The time range of a page: a preset, or two dates.

import { all, on, one } from "./dom.js";

function show(form, range) {
  const query = new URLSearchParams([...new FormData(form)].filter(([name, value]) => value && !(name in range)));
  for (const [name, value] of Object.entries(range)) if (value) query.set(name, value);
  location.href = `${form.action.split("?")[0]}?${query}`;
}

function showDates({ form }) {
  const [since, until] = all("[type=datetime-local]", form);
  until.setCustomValidity(since.value && until.value && since.value >= until.value ? "Choose a time after the first." : "");
  if (since.reportValidity() && until.reportValidity()) show(form, { since: since.value, until: until.value });
  until.setCustomValidity("");
}

on("change", "[data-range]", ({ form, value }) => show(form, { since: value, until: "" }));
on("click", ".dates button", showDates);
on("keydown", ".dates input", (input, event) => {
  if (event.key !== "Enter") return;
  event.preventDefault();
  showDates(input);
});

// After Back, a browser puts into the controls what was last chosen there, which is not what the page shows.
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted && performance.getEntriesByType("navigation")[0]?.type !== "back_forward") return;
  for (const control of all("[data-range], [data-submit]")) control.form.reset();
  one(".dates")?.removeAttribute("open");
});
