// A loop as a loop: its steps, and its scores and costs, beside its drafts or tries.

import { choose } from "./address.js";
import { get } from "./api.js";
import { Fitted, chart } from "./chart.js";
import { field, h, select } from "./dom.js";
import { Drafts, draftMeant } from "./drafts.js";
import { trouble, useLoaded } from "./live.js";
import { Spread } from "./spread.js";
import { Tries } from "./tries.js";
import { writtenOf } from "./values.js";
import { UNITS, counted, number, progressOf } from "./words.js";

// A brief status lists no more loops than this.
const MOST_LISTED = 50;

const depth = (loop) => loop.path.split("[").length;

export function Loops({ context, loops, children }) {
  const least = Math.min(...loops.map(depth));
  const loop = loops.find((each) => each.path === context.values.show) ?? loops.findLast((each) => depth(each) === least);
  const hasDrafts = ["repeat", "talk"].includes(loop.kind);
  const { data: iterations, error } = useLoaded(loop.path, context.stamp, () => (hasDrafts ? get(`${context.path}/iterations`, { loop: loop.path }) : []));

  const running = [...context.run.steps.filter((step) => step.status === "running"), ...context.speech].map((each) => each.path);
  const stepOf = (path) => path.slice(loop.path.length).split("/").slice(1).find((part) => !/^(try|sample|best)\.\d+$/.test(part));
  const active = running.filter((path) => path.startsWith(`${loop.path}[`)).map(stepOf);
  const written = writtenOf(context.flow, loop.id, loop.kind);
  const goal = written?.minimize ?? written?.maximize ?? written?.score;
  const head = [
    h("div", { class: "heading" },
      h("h2", {}, loop.path, " ", h("span", { class: "muted" }, `${number(progressOf(loop))} of ${counted(loop.max_iterations, UNITS[loop.kind])}`)),
      loops.length > 1 && field("Loop", select(
        { value: loop.path, onchange: ({ target }) => choose({ show: target.value, draft: null, since: null, try: null }) },
        loops.map(({ path }) => [path, path])), loops.length >= MOST_LISTED && "Only the latest inner loops are listed. An item's page has its own.")),
    diagram(written, active),
    goal && h("p", { class: "muted" }, "The score is ", h("code", {}, goal), `, and ${loop.lower_is_better ? "lower" : "higher"} is better.`),
  ];
  if (loop.kind === "optimize") return h(Tries, { context, loop, head }, children);

  const hasDraft = loop.kind === "repeat" && iterations?.some((each) => each.ended);
  const options = {
    unit: UNITS[loop.kind],
    chosen: hasDraft && draftMeant(iterations, context.values)?.iteration,
    choose: hasDraft ? (draft) => choose({ draft }) : null,
  };
  return h(
    "div",
    { class: "columns" },
    h("section", { class: "card" },
      head,
      trouble(error),
      iterations?.length > 0 && h(Fitted, { draw: (width) => chart(iterations, { ...options, width }) }),
      loop.kind === "for_each" && h(Spread, { context, loop })),
    h("div", {}, hasDraft && h(Drafts, { context, loop, iterations }), children),
  );
}

function diagram(loop, active) {
  if (!loop) return null;
  const parts = (loop.parties ?? loop.steps ?? [...loop.propose, ...loop.measure]).filter((part) => part.listed !== false);
  const check = (each) => (typeof each === "string" ? h("code", {}, each) : each.marker ? ["a reply says ", h("code", {}, each.marker)] : each.judge ? "a judge agrees" : "a function agrees");
  const until = (loop.until ?? []).map((each, at) => [at > 0 && " and ", check(each)]);
  const again = until.length ? ["again until ", until] : loop.over || loop.file || loop.files || loop.plan ? "again for each item" : "again, up to the cap";
  return h(
    "div",
    { class: "ring" },
    h("ol", {}, parts.map((part) => h("li", { "aria-current": active.includes(part.id ?? part.name) ? "step" : null }, part.id ?? part.name))),
    h("p", {}, h("span", {}, "↺ ", again)),
  );
}
