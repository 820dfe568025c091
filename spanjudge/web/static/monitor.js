// A monitor's page.

import { onSubmit, startBackfill } from "./lib/actions.js";

onSubmit("[data-backfill]", ({ since, sample }, form) =>
  startBackfill({ monitor: form.dataset.backfill, since: since.value || null, sample: sample.value / 100 }),
);
