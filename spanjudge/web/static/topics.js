// Finding topics.

import { go, onSubmit } from "./lib/actions.js";
import { withQuery } from "./lib/dom.js";
import { operate } from "./lib/requests.js";

onSubmit("#fit form", async (fields, form) => {
  const given = { ...form.dataset, name: fields.name.value.trim(), of: fields.of.value, embed: fields.embed.value };
  const { stopped } = await operate("topics/fit", Object.fromEntries(Object.entries(given).filter(([, value]) => value)));
  if (stopped) throw new Error(`Some traces were not labelled: ${stopped}`);
  await go(withQuery(location, { name: given.name }));
});
