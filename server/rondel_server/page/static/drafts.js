// One draft with its review, or how it differs from another.

import { choose, runLink } from "./address.js";
import { get } from "./api.js";
import { few, field, h, select, useLayoutEffect, useRef } from "./dom.js";
import { entry } from "./entries.js";
import { trouble, useLoaded } from "./live.js";
import { marked } from "./diffs.js";
import { errorText } from "./output.js";
import { body, parsed, shown } from "./values.js";
import { asText } from "./words.js";

const MOST_OPTIONS = 20;
const MOST_ENTRIES = 500;
const MOST_OF_A_REVIEW = 10;

/** The best, until another is picked. Undefined if the one picked has not ended. */
export function draftMeant(iterations, values) {
  const drafts = iterations.filter((each) => each.ended);
  return values.draft ? drafts.find((each) => each.iteration === Number(values.draft)) : (drafts.find((each) => each.best) ?? drafts.at(-1));
}

export function Drafts({ context, loop, iterations }) {
  const { values } = context;
  const drafts = iterations.filter((each) => each.ended);
  const draft = draftMeant(iterations, values);
  const since = drafts.find((each) => each.iteration === Number(values.since));
  const missing = draft ? !since && values.since : values.draft;
  return h(
    "section",
    { class: "card" },
    h("div", { class: "heading" }, h("h2", {}, "Drafts"), h("div", { class: "row" },
      field("Iteration", h(Picker, { name: "draft", drafts, value: draft?.iteration ?? values.draft })),
      field("Changes since", h(Picker, { name: "since", drafts, value: values.since ?? "", none: "None" })))),
    missing
      ? h("div", { class: "draft refusal" }, `There is no finished iteration ${missing}. The latest is ${drafts.at(-1).iteration}.`)
      : h(Draft, { context, loop, draft, since }),
  );
}

function Draft({ context, loop, draft, since }) {
  const under = `${loop.path}[${draft.iteration}]`;
  const { data, earlier, error } = useLoaded([under, since?.iteration], [draft, context.run.status], async () => {
    const wanted = { loop: loop.path, first: (since ?? draft).iteration, second: draft.iteration };
    const [diff, entries] = await Promise.all([get(`${context.path}/diff`, wanted), get(`${context.path}/timeline`, { under, limit: MOST_ENTRIES })]);
    return { diff, isDiff: Boolean(since), review: reviewOf(diff.texts[1], entries), isCut: entries.length === MOST_ENTRIES };
  });
  // While the next draft loads, the last one stays, faded, so that the page does not jump.
  const { diff, isDiff, review = [], isCut } = data ?? (!error && earlier) ?? {};
  return h(
    "div",
    { "aria-busy": !data && !error },
    trouble(error),
    draft.error
      ? h("div", { class: "draft refusal" }, "This iteration failed, and left no draft.", errorText(draft.error))
      : diff && h("div", { class: "draft" }, isDiff ? marked(diff.changes) : shown(parsed(diff.texts[1]), body)),
    review.length > 0 && h("div", { class: "review" },
      h("h3", {}, isCut ? `Its review, from the last ${MOST_ENTRIES} entries` : "Its review"),
      few(review, MOST_OF_A_REVIEW, "entries", (some) => some.map((each) => entry(context, each)))),
    h("a", { class: "further", href: runLink(context.id, ["timeline"], { under }) }, "All that happened in this iteration"),
  );
}

/** What came after the draft was written. If no turn wrote it, only the verdicts are known to be about it. */
function reviewOf(text, entries) {
  const wrote = entries.findIndex(({ turn }) => turn && asText(parsed(turn.text)).trim() === asText(parsed(text)).trim());
  const later = wrote < 0 ? entries.filter((each) => each.data.votes?.length || each.kind === "iteration") : entries.slice(wrote + 1);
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
