// The pages of a monitor and of a run.

import { onAction, onSubmit, startBackfill } from "./lib/actions.js";

onSubmit("[data-backfill]", ({ since, sample }, form) =>
  startBackfill({ monitor: form.dataset.backfill, since: since.value || null, sample: sample.value / 100 }),
);
onAction("[data-resume]", (button) => startBackfill(JSON.parse(button.dataset.resume)));
