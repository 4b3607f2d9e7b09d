// One draft with its review, or how it differs from another.

import { choose, runLink } from "./address.js";
import { get } from "./api.js";
import { field, h, select, useLayoutEffect, useRef } from "./dom.js";
import { entry } from "./entries.js";
import { trouble, useLoaded } from "./live.js";
import { body, parsed, shown } from "./values.js";
import { asText, prose } from "./words.js";

const MOST_OPTIONS = 20;

/** The best, until another is picked. */
export function draftMeant(iterations, values) {
  const drafts = iterations.filter((each) => each.ended);
  return drafts.find((each) => each.iteration === Number(values.draft)) ?? drafts.find((each) => each.best) ?? drafts.at(-1);
}

export function Drafts({ context, loop, iterations }) {
  const drafts = iterations.filter((each) => each.ended);
  const draft = draftMeant(iterations, context.values);
  const since = drafts.find((each) => each.iteration === Number(context.values.since));
  const under = `${loop.path}[${draft.iteration}]`;
  const { data, earlier, error } = useLoaded([under, since?.iteration], draft.error, async () => {
    const wanted = { loop: loop.path, first: (since ?? draft).iteration, second: draft.iteration };
    const [diff, entries] = await Promise.all([get(`${context.path}/diff`, wanted), get(`${context.path}/timeline`, { under, limit: 20 })]);
    return { diff, isDiff: Boolean(since), review: reviewOf(diff.texts[1], entries) };
  });
  const { diff, isDiff, review } = data ?? earlier ?? {};
  return h(
    "section",
    { class: "card", "aria-busy": !data },
    h("div", { class: "heading" }, h("h2", {}, "Drafts"), h("div", { class: "row" },
      field("Iteration", h(Picker, { name: "draft", drafts, value: draft.iteration })),
      field("Changes since", h(Picker, { name: "since", drafts, value: since?.iteration ?? "", none: "None" })))),
    trouble(error),
    draft.error
      ? h("div", { class: "draft refusal" }, "This iteration failed, and left no draft. ", prose(draft.error))
      : diff && h("div", { class: "draft" }, isDiff ? marked(diff.changes) : shown(parsed(diff.texts[1]), body)),
    review?.length > 0 && h("div", { class: "review" }, h("h3", {}, "Its review"), review.map((each) => entry(context, each))),
    h("a", { class: "further", href: runLink(context.id, ["timeline"], { under }) }, "All that happened in this iteration"),
  );
}

/** What came after the draft was written. If no turn wrote it, only the verdicts are known to be about it. */
function reviewOf(text, entries) {
  const wrote = entries.findIndex(({ turn }) => turn && asText(parsed(turn.text)).trim() === asText(parsed(text)).trim());
  const later = wrote < 0 ? entries.filter((each) => each.step === "judge" || each.kind === "iteration") : entries.slice(wrote + 1);
  return later.filter((each) => each.kind !== "wait" && (each.kind !== "iteration" || each.data.checks.length));
}

/** Among many, a number is typed. It is taken when it is whole, and no update rewrites it before then. */
function Picker({ name, drafts, value, none }) {
  const [control, isLong] = [useRef(), useRef(false)];
  if (!control.current || control.current !== document.activeElement) isLong.current = drafts.length > MOST_OPTIONS;
  useLayoutEffect(() => void (control.current.value = value), [value, isLong.current]);
  const attributes = { ref: control, onchange: ({ target }) => choose({ [name]: target.value }) };
  if (isLong.current) return h("input", { ...attributes, type: "number", min: 1, max: drafts.at(-1).iteration, placeholder: none });
  const describe = (each) => [each.iteration, each.score !== null && `score ${each.score}`, each.best && (each.score === null ? "kept" : "best"), each.error && "failed"].filter(Boolean).join(" · ");
  return select(attributes, [...(none ? [["", none]] : []), ...drafts.map((each) => [each.iteration, describe(each)])]);
}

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
