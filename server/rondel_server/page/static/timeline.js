// All that happened, in order. It opens at the latest entries, and grows as the run goes on.

import { changed, runLink } from "./address.js";
import { get } from "./api.js";
import { empty, field, h, pages, select, useLayoutEffect } from "./dom.js";
import { entry } from "./entries.js";
import { trouble, useLoaded } from "./live.js";
import { writing } from "./speech.js";

const PAGE = 100;
const LONGEST_VIEW = 500;
const SORTS = {
  "": ["Everything"],
  talk: ["The conversation", "turn", "steer", "compaction"],
  code: ["Commands and functions", "command", "function", "program"],
  approvals: ["Approvals", "approval", "answer"],
  trouble: ["Failures and waits"],
};

async function firstLoad(path, only, { after, before }) {
  const found = await get(path, { ...only, after, before, limit: PAGE + 1 });
  const isFull = found.length > PAGE;
  if (after) return { entries: found.slice(0, PAGE), earlier: Number(after) > 0, later: isFull };
  return { entries: found.slice(-PAGE), earlier: isFull, later: Boolean(before) };
}

/** A turn is read again until its tools have answered. */
async function grown(path, only, view) {
  if (view.later) return view;
  const open = view.entries.slice(-PAGE / 2).find((each) => each.turn?.tool_results.includes(null));
  const after = open ? open.seq - 1 : view.entries.at(-1).seq;
  const kept = view.entries.filter((each) => each.seq <= after);
  const entries = [...kept, ...(await get(path, { ...only, after, limit: LONGEST_VIEW + 1 - kept.length }))];
  return { ...view, entries: entries.slice(0, LONGEST_VIEW), later: entries.length > LONGEST_VIEW };
}

export function Entries({ context, only }) {
  const [path, { after, before }] = [`${context.path}/timeline`, context.values];
  const { data, error } = useLoaded([only, after, before], context.stamp, (view) =>
    view?.entries.length ? grown(path, only, view) : firstLoad(path, only, { after, before }));

  // A reader at the very end is following the run.
  const isFollowing = scrollY > 0 && innerHeight + scrollY > document.body.scrollHeight - 40 && document.querySelector(".turns article");
  useLayoutEffect(() => void (isFollowing && data && scrollTo(0, document.body.scrollHeight)), [data?.entries.length]);

  if (!data) return trouble(error);
  const { entries, earlier, later } = data;
  const move = (values) => changed({ after: null, before: null, ...values });
  const isInView = ({ path: at }) => (!only.under || `${at}/`.startsWith(`${only.under}/`) || at.startsWith(`${only.under}[`)) && (!only.step || `/${at}`.endsWith(`/${only.step}`));
  const live = later || only.trouble || (only.kind?.length && !only.kind.includes("turn")) ? [] : context.speech.filter(isInView);
  return [
    trouble(error),
    pages(earlier && ["From the start", move({ after: "0" })], earlier && entries.length > 0 && ["Earlier", move({ before: entries[0].seq })]),
    h("div", { class: "turns" }, entries.map((each) => entry(context, each)), writing(live)),
    entries.length + live.length === 0 && empty("Nothing of this kind has happened."),
    pages(later && entries.length > 0 && ["Later", move({ after: entries.at(-1).seq })], later && ["Latest", move({})]),
  ];
}

export function Timeline({ context }) {
  const { under, step, show = "" } = context.values;
  const go = (values) => (location.hash = runLink(context.id, ["timeline"], { under, step, show, ...values }));
  const flow = useLoaded(context.path, null, () => get(`${context.path}/flow`)).data;
  const steps = [...new Set([...stepIds(flow?.steps), step].filter(Boolean))];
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
  const to = (path, label) => h("a", { href: changed({ under: path, after: null, before: null }), "aria-current": path === under ? "true" : null }, label);
  const parts = [...under.matchAll(/[^/[\]]+|\[\d+\]/g)].map((part) => [" › ", to(under.slice(0, part.index + part[0].length), part[0])]);
  return [to(null, "Whole run"), parts];
}

const LEAVES = ["prompt", "shell", "call", "approval", "sleep", "talk", "judge"];

function stepIds(part) {
  if (part === null || typeof part !== "object") return [];
  const own = typeof part.id === "string" && LEAVES.some((key) => key in part) ? [part.id] : part.judge ? ["judge"] : [];
  return [...own, ...Object.values(part).flatMap(stepIds)];
}
