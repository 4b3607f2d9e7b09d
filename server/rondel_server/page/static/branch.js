// The branch that a run has made, and the commands that review it and take it.

import { card, h, useState } from "./dom.js";
import { counted, prose } from "./words.js";

const MOST_FILES = 8;

function Command({ label, command }) {
  const [copied, setCopied] = useState(null);
  const copy = () => navigator.clipboard.writeText(command).then(() => setCopied(command));
  return h("div", { class: "command" },
    h("h3", {}, label),
    h("code", { class: "block" }, command),
    // A browser has no clipboard for a page that is served over plain HTTP from another host.
    navigator.clipboard && h("button", { class: "quiet", onclick: copy, "aria-label": `Copy the command to ${label.toLowerCase()}` }, copied === command ? "Copied" : "Copy"));
}

/** For a `repository`, or for the `gain` of an `optimize`. */
export function taking(made) {
  const others = made.files_changed - Math.min(made.files.length, MOST_FILES);
  return made.review && [
    h("p", {}, h("code", {}, made.branch), ` changes ${counted(made.files_changed, "file")}: `, made.files.slice(0, MOST_FILES).join(", "), others > 0 && ` and ${others} more`, "."),
    made.test_settings.length > 0 && h("p", { class: "notice" }, `These can configure tests, so read them first: ${made.test_settings.join(", ")}.`),
    made.notes.map((note) => h("p", { class: "muted" }, prose(note))),
    h(Command, { label: "Review it", command: made.review }),
    made.take && h(Command, { label: "Take it", command: made.take }),
  ];
}

export function branchCard({ repository, ended_at }) {
  if (repository.branch) return card(`The branch, with ${counted(repository.commits, "commit")}`, taking(repository));
  return card("The branch", h("p", { class: "muted" }, ended_at ? "Nothing was committed, so there is no branch." : "Nothing has been committed yet."));
}
