// The server renders everything. Each of these modules adds one behaviour to its pages.

import "./live.js";
import "./dialogs.js";
import "./selection.js";
import "./bulk.js";
import "./suggestions.js";
