// All that happened, in order. It opens at the latest entries, and moves on with the run.

import { changed, choose, runLink } from "./address.js";
import { get } from "./api.js";
import { empty, field, h, pages, select, useLayoutEffect, useRef } from "./dom.js";
import { entry } from "./entries.js";
import { trouble, useLoaded } from "./live.js";
import { isFollowing, isReading, keepUp, startFollowing } from "./reader.js";
import { writing } from "./speech.js";
import { stepsOf } from "./values.js";

const MOST_LATEST = 100;
const MOST_FROM_A_PLACE = 300;
const SORTS = {
  "": ["Everything"],
  talk: ["The conversation", "turn", "steer", "compaction"],
  code: ["Commands and functions", "command", "function", "program"],
  approvals: ["Approvals", "approval", "answer"],
  trouble: ["Failures and waits"],
};
const NO_PLACE = { after: null, before: null, end: null };

/** Every entry is read anew each time, since one can change: its tools answer, or it is replayed. */
async function load(path, only, { after, before }) {
  const most = after ? MOST_FROM_A_PLACE : MOST_LATEST;
  const found = await get(path, { ...only, after, before, limit: most + 1 });
  const isFull = found.length > most;
  if (after) return { only, entries: found.slice(0, most), earlier: Number(after) > 0, later: isFull };
  return { only, entries: found.slice(-most), earlier: isFull, later: Boolean(before) };
}

/** When a view has outgrown its size, the address changes to suit the reader. Until then they see what they saw. */
async function reload(path, only, place, last) {
  const view = await load(path, only, place);
  if (!last?.entries.length) return view;
  const first = last.entries[0].seq;
  if (view.later && !last.later && isFollowing()) choose(NO_PLACE);
  else if (view.entries[0]?.seq > first && isReading()) choose({ ...NO_PLACE, after: last.earlier ? first - 1 : 0 });
  else return view;
  return last;
}

function isWithin(path, { under, step }) {
  const isUnder = !under || `${path}/`.startsWith(`${under}/`) || path.startsWith(`${under}[`);
  return isUnder && (!step || path.split(/\[\d+\]\/?|\//).includes(step));
}

export function Entries({ context, only }) {
  const { after, before, end } = context.values;
  const loaded = useLoaded([only, after, before], context.stamp, (last) => reload(`${context.path}/timeline`, only, { after, before }, last));
  const hasSameFilter = JSON.stringify(loaded.earlier?.only) === JSON.stringify(only);
  const view = loaded.data ?? (hasSameFilter ? loaded.earlier : null);
  if (!view) return trouble(loaded.error);

  const { entries, earlier, later } = view;
  const move = (values) => changed({ ...NO_PLACE, ...values });
  const isOfSort = (each) => !only.trouble && (!only.kind?.length || only.kind.includes(each.command === undefined ? "turn" : "command"));
  const live = later ? [] : context.speech.filter((each) => isOfSort(each) && isWithin(each.path, only));
  return [
    trouble(loaded.error),
    pages(earlier && ["From the start", move({ after: 0 })], earlier && entries.length > 0 && ["Earlier", move({ before: entries[0].seq })]),
    h(Growing, { isLive: !later && (end || !context.run.ended_at), startsAtEnd: Boolean(end) }, entries.map((each) => entry(context, each)), writing(live)),
    entries.length + live.length === 0 && empty("Nothing of this kind has happened."),
    pages(later && entries.length > 0 && ["Later", move({ after: entries.at(-1).seq })], later && ["Latest", move({ end: true })]),
  ];
}

/** It keeps a reader who is at its end there, also through the last entries of a run that has just ended. */
function Growing({ isLive, startsAtEnd, children }) {
  const wasLive = useRef(false);
  wasLive.current ||= isLive;
  useLayoutEffect(() => void (startsAtEnd && isLive && startFollowing()), [startsAtEnd, isLive]);
  useLayoutEffect(() => void (wasLive.current && keepUp()));
  return h("div", { class: "turns" }, children);
}

export function Timeline({ context }) {
  const { under, step, show = "" } = context.values;
  const go = (values) => location.assign(runLink(context.id, ["timeline"], { under, step, show, ...values }));
  const written = stepsOf(context.flow?.steps);
  const hasJudge = written.some((each) => (each.repeat ?? each.talk ?? each.optimize)?.until?.some((check) => check.judge));
  const steps = [...new Set([...written.map((each) => each.id), hasJudge && "judge", step].filter(Boolean))];
  const kind = Object.hasOwn(SORTS, show) ? SORTS[show].slice(1) : [];
  return h(
    "div",
    { class: "reading" },
    h("div", { class: "row filters" },
      field("Show", select({ value: show, onchange: ({ target }) => go({ show: target.value }) }, Object.entries(SORTS).map(([name, [label]]) => [name, label]))),
      field("Step", select({ value: step ?? "", onchange: ({ target }) => go({ step: target.value }) }, [["", "All"], ...steps.map((id) => [id, id])])),
      under && h("nav", { class: "crumbs", "aria-label": "Narrowed to" }, crumbs(under))),
    h(Entries, { context, only: { under, step, kind, trouble: show === "trouble" } }),
  );
}

/** Each loop, iteration and step around a path, as a way to widen the view to it. */
function crumbs(under) {
  const to = (path, label) => h("a", { href: changed({ ...NO_PLACE, under: path }), "aria-current": path === under ? "true" : null }, label);
  const parts = [...under.matchAll(/[^/[\]]+|\[\d+\]/g)].map((part) => [" › ", to(under.slice(0, part.index + part[0].length), part[0])]);
  return [to(null, "Whole run"), parts];
}
