// Making, trimming, renaming and deleting a dataset. Each change names the version that the page shows.

import { go, onAction, onSubmit } from "./lib/actions.js";
import { datasetPage } from "./lib/datasets.js";
import { all, on, one, plural } from "./lib/dom.js";
import { operate } from "./lib/requests.js";

const shown = one("#dataset")?.dataset;
const [name, basedOn] = [shown?.name, Number(shown?.version ?? 0)];

const base64 = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split("base64,")[1] ?? "");
    reader.onerror = () => reject(new Error("The file cannot be read. Choose it again."));
    reader.readAsDataURL(file);
  });

onSubmit("#upload form", async (fields) => {
  const [[file], maxBytes] = [fields.file.files, Number(fields.file.dataset.maxBytes)];
  if (file.size > maxBytes) throw new Error(`The file is larger than ${maxBytes >> 20} MiB. Use “spanjudge dataset add”.`);
  const done = await operate("datasets/add_file", {
    name: name ?? fields.name.value.trim(),
    content: await base64(file),
    format: /\.(\w{1,20})$/.exec(file.name)?.[1] ?? "",
    input_keys: fields.input_keys.value.trim() || null,
    expected_keys: fields.expected_keys.value.trim() || null,
    replace: fields.replace?.checked ?? false,
    based_on: basedOn,
  });
  if (done.version === basedOn) throw new Error(`Nothing changed: the dataset has the file's ${plural(done.unchanged, "row")} already.`);
  await go(datasetPage(done.dataset));
});

const picked = () => all(".example :checked").map((box) => box.value);
const offerRemoval = () => all("#remove").forEach((button) => (button.disabled = !picked().length));
on("change", ".example input", offerRemoval);
offerRemoval(); // a box may have been ticked before this script came
onAction("#remove", async () => {
  await operate("datasets/edit", { name, remove: picked(), based_on: basedOn });
  await go(datasetPage(name));
});

onSubmit("#rename form", async ({ name: to, description }) => {
  if (description.value !== description.defaultValue) {
    await operate("datasets/edit", { name, description: description.value, based_on: basedOn });
    description.defaultValue = description.value; // the name may yet be refused
  }
  const renamed = await operate("datasets/rename", { name, to: to.value.trim() });
  await go(datasetPage(renamed.name));
});

onSubmit("#delete form", async (fields) => {
  await operate("datasets/delete", { name, with_experiments: fields.with_experiments?.checked ?? false, based_on: basedOn });
  await go("/datasets");
});
