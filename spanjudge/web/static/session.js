// A session's page.

import { keys, one } from "./lib/dom.js";
import { labelling } from "./lib/labels.js";
import { refresh } from "./lib/parts.js";

labelling(() => refresh(location.href, "scores"));
keys({ l: () => one("#label-session").checkVisibility() && one("#label-session").click() });
