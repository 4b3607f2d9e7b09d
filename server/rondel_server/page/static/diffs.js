// How two texts differ, word by word, and how two sets of files do.

import { few, h } from "./dom.js";
import { code } from "./values.js";

const MOST_FILES = 30;
const MOST_OPEN = 5;
const MOST_LINES = 2000;

/** Changes with at most one short word between them are joined, so that a rewritten phrase reads as one. */
export function marked(changes) {
  const pieces = [];
  let [removed, added] = ["", ""];
  const flush = () => {
    pieces.push(removed.trim() && h("del", {}, removed), added && h("ins", {}, added));
    [removed, added] = ["", ""];
  };
  for (const [at, { kind, text }] of changes.entries()) {
    const bridges = kind === "same" && /^ (\w{1,3} )?$/.test(text) && (removed || added) && at < changes.length - 1;
    if (kind === "removed" || bridges) removed += text;
    if (kind === "added" || bridges) added += text;
    if (kind !== "same" || bridges) continue;
    flush();
    pieces.push(text);
  }
  flush();
  return h("div", { class: "text diff" }, pieces);
}

function fileDiff({ path, patch }, at) {
  const all = patch.trimEnd().split("\n");
  const lines = all.slice(Math.max(all.findIndex((line) => line.startsWith("@@")), 1));
  const line = (text) => h({ "+": "ins", "-": "del" }[text[0]] ?? "span", { class: text.startsWith("@@") ? "muted" : null }, `${text}\n`);
  const content = lines.length > MOST_LINES ? code(patch) : h("div", { class: "text code block patch" }, lines.map(line));
  return h("details", { key: path, open: at < MOST_OPEN }, h("summary", {}, h("code", {}, path)), content);
}

export const fileDiffs = (files) => (files.length ? few(files, MOST_FILES, "files", (some) => some.map(fileDiff)) : h("p", { class: "muted" }, "No file changed."));
