// All runs, newest first. The filters and the page are in the address, so Back works and a link can be shared.

import { changed, link, runLink } from "./address.js";
import { getPage } from "./api.js";
import { empty, field, h, pages, select, table, useLayoutEffect, useRef } from "./dom.js";
import { trouble, useLoaded, useTicks, useTitle } from "./live.js";
import { Needs } from "./needs.js";
import { UNITS, badgesOf, counted, number, progressOf, rounded, spend, tags, when } from "./words.js";

/** Each choice of state, with the service's filter for it. */
const STATES = {
  running: ["Running", { status: "running" }],
  waiting: ["Waiting", { status: "waiting" }],
  completed: ["Completed", { status: "completed" }],
  passed: ["Passed", { verdict: "passed" }],
  done: ["Finished, with no check", { verdict: "done" }],
  not_passed: ["Did not pass", { verdict: "not_passed" }],
  max_iterations: ["Reached its cap", { stop_reason: "max_iterations" }],
  stalled: ["Stalled", { stop_reason: "stalled" }],
  budget: ["Out of budget", { stop_reason: "budget" }],
  rejected: ["Rejected", { stop_reason: "rejected" }],
  failed: ["Failed", { status: "failed" }],
  cancelled: ["Cancelled", { status: "cancelled" }],
};
const SPANS = [["", "Any time"], ["1h", "Last hour"], ["24h", "Last day"], ["7d", "Last week"], ["30d", "Last 30 days"]];
const COLUMNS = [["Run", "wide"], ["State", "wraps"], ["Progress", "wraps"], ["Score", "figure"], ["Spend", "figure"], ["Started", "figure"]];

export function RunList({ values }) {
  useTitle("Runs");
  const [ticks, refresh] = useTicks(1500);
  const tag = values.tag?.split(/[\s,]+(?=[^\s,=]+=)/).map((each) => each.trim());
  const { status, ...others } = values;
  const state = Object.hasOwn(STATES, status ?? "") ? STATES[status][1] : { status };
  const { data, error } = useLoaded(values, ticks, () => getPage("v1/runs", { ...others, ...state, tag, limit: 50 }));
  return [
    trouble(error),
    h(Needs, { ticks, refresh }),
    h("div", { class: "heading" }, h("h1", {}, "Runs"), h("a", { class: "button primary", href: "#/new" }, "Start a run")),
    h(Filters, { values }),
    data && (data.found.length ? table(COLUMNS, data.found.map((run) => [run.id, cells(run)])) : nothing(values)),
    pages(values.before && ["Newest", changed({ before: null })], data?.more && ["Older", changed({ before: data.found.at(-1).id })]),
  ];
}

function Filters({ values }) {
  const form = useRef();
  useLayoutEffect(() => {
    for (const control of form.current.elements) control.value = values[control.name] ?? "";
  }, [JSON.stringify(values)]);

  function apply(event) {
    event.preventDefault();
    location.hash = link([], Object.fromEntries([...new FormData(form.current)].map(([name, value]) => [name, value.trim()])));
  }
  return h(
    "form",
    { ref: form, class: "row filters", role: "search", onchange: apply, onsubmit: apply },
    field("State", select({ name: "status" }, [["", "All"], ...Object.entries(STATES).map(([name, [label]]) => [name, label])])),
    field("Started", select({ name: "since" }, SPANS)),
    field("Flow or id", h("input", { name: "search", type: "search", placeholder: "Any part of it" })),
    field("Tags", h("input", { name: "tag", type: "search", placeholder: "KEY=VALUE, …" })),
  );
}

const nothing = (asked) =>
  Object.keys(asked).length ? empty("No run fits these filters.") : empty("There are no runs yet. ", h("a", { href: "#/new" }, "Start the example"), ", which needs no key.");

function cells(run) {
  const loop = run.loops.findLast((each) => !each.path.includes("["));
  return [
    [h("a", { class: "name", href: runLink(run.id) }, run.flow, " ", h("code", {}, run.id)), tags(run)],
    badgesOf(run),
    loop ? progress(loop) : counted(run.turns, "turn"),
    rounded(loop?.score ?? null),
    spend(run.cost),
    when(run.created_at),
  ];
}

function progress(loop) {
  const done = progressOf(loop);
  const failed = loop.items?.failed ? `, ${number(loop.items.failed)} did not pass` : "";
  return h(
    "span",
    { class: "progress" },
    h("progress", { value: done, max: loop.max_iterations || 1, "aria-hidden": "true" }),
    `${number(done)} of ${counted(loop.max_iterations, UNITS[loop.kind])}${failed}`,
  );
}
