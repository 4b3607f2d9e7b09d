// One draft, or how it differs from another.

import { get } from "./api.js";
import { field, h, select, show } from "./dom.js";
import { body } from "./words.js";

const MOST_OPTIONS = 200;

export function draftsCard({ path, refresh }) {
  const [pickers, text] = [h("div", { class: "row" }), h("div", { class: "draft" })];
  const element = h("section", { class: "card", hidden: true }, h("div", { class: "heading" }, h("h2", {}, "Drafts"), pickers), text);
  let picked = {};
  let fetched = null;

  function pick(choice) {
    picked = { ...picked, ...choice };
    refresh();
  }

  function picker(label, name, drafts, value, none) {
    const attributes = { "data-key": name, onchange: ({ target }) => pick({ [name]: Number(target.value) }) };
    const describe = (each) => `${each.iteration}${each.score === null ? "" : ` · score ${each.score}`}${each.best ? " · best" : ""}`;
    return field(
      label,
      drafts.length > MOST_OPTIONS
        ? h("input", { ...attributes, type: "number", min: 1, max: drafts.at(-1).iteration, value: value || null, placeholder: none })
        : select(attributes, [...(none ? [[0, none]] : []), ...drafts.map((each) => [each.iteration, describe(each)])], value),
    );
  }

  /** Gives the iteration that is shown: the best, until another is picked. */
  async function update(loop, iterations) {
    const drafts = loop?.kind === "repeat" ? iterations.filter((each) => each.ended) : [];
    element.hidden = !drafts.length;
    if (!drafts.length) return null;
    const known = (number) => drafts.find((each) => each.iteration === number);
    const second = (known(picked.second) ?? drafts.find((each) => each.best) ?? drafts.at(-1)).iteration;
    const first = known(picked.first)?.iteration ?? 0;
    show(pickers, [drafts.length > MOST_OPTIONS || drafts, first, second], () => [
      picker("Iteration", "second", drafts, second),
      picker("Changes since", "first", drafts, first, "None"),
    ]);
    const wanted = { loop: loop.path, first: first || second, second };
    if (fetched !== JSON.stringify(wanted)) {
      const diff = await get(`${path}/diff`, wanted);
      fetched = JSON.stringify(wanted);
      show(text, wanted, () => (first ? marked(diff.changes) : body(diff.texts[1])));
    }
    return second;
  }

  return { element, update, choose: (second) => pick({ second }) };
}

/** Changes with at most one short word between them are joined, so that a rewritten phrase reads as one. */
function marked(changes) {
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
