// A loop as a loop: its steps, and its scores and costs, beside its drafts or tries.

import { choose, runLink } from "./address.js";
import { get } from "./api.js";
import { Fitted, chart } from "./chart.js";
import { field, h, select } from "./dom.js";
import { Drafts, draftMeant } from "./drafts.js";
import { trouble, useLoaded } from "./live.js";
import { Tries } from "./tries.js";
import { findPart } from "./values.js";
import { UNITS, counted, number } from "./words.js";

const depth = (loop) => loop.path.split("[").length;

export function Loops({ context, loops, children }) {
  const least = Math.min(...loops.map(depth));
  const loop = loops.find((each) => each.path === context.values.show) ?? loops.findLast((each) => depth(each) === least);
  const flow = useLoaded(context.path, null, () => get(`${context.path}/flow`)).data;
  const { data: iterations, error } = useLoaded(loop.path, [loop, context.run.cost, context.run.status], () =>
    (loop.kind === "optimize" ? [] : get(`${context.path}/iterations`, { loop: loop.path })));

  const running = [...context.run.steps.filter((step) => step.status === "running"), ...context.speech].map((each) => each.path);
  const stepOf = (path) => path.slice(loop.path.length).split("/").slice(1).find((part) => !/^(try|sample|best)\.\d+$/.test(part));
  const active = running.filter((path) => path.startsWith(`${loop.path}[`)).map(stepOf);
  const written = findPart(flow, (part) => part.id === loop.id && part[loop.kind])?.[loop.kind];
  const goal = written?.minimize ?? written?.maximize ?? written?.score;
  const head = [
    h("div", { class: "heading" },
      h("h2", {}, loop.path, " ", h("span", { class: "muted" }, `${number(loop.iterations)} of ${counted(loop.max_iterations, UNITS[loop.kind])}`)),
      loops.length > 1 && field("Loop", select(
        { value: loop.path, onchange: ({ target }) => choose({ show: target.value, draft: null, since: null, try: null }) },
        loops.map(({ path }) => [path, path])))),
    diagram(written, active),
    goal && h("p", { class: "muted" }, "The score is ", h("code", {}, goal), `, and ${written.minimize ? "lower" : "higher"} is better.`),
  ];
  if (loop.kind === "optimize") return h(Tries, { context, loop, head }, children);

  const draft = loop.kind === "repeat" && iterations && draftMeant(iterations, context.values);
  const openItem = (index) => (location.hash = runLink(context.id, ["items", index], { loop: loop.path }));
  const options = { unit: UNITS[loop.kind], chosen: draft?.iteration, choose: { repeat: (chosen) => choose({ draft: chosen }), for_each: openItem }[loop.kind] };
  return h(
    "div",
    { class: "columns" },
    h("section", { class: "card" }, head, trouble(error), iterations?.length > 0 && h(Fitted, { draw: (width) => chart(iterations, { ...options, width }) }),
      loop.kind === "for_each" && h("a", { class: "further", href: runLink(context.id, ["items"], { loop: loop.path }) }, "See each item")),
    h("div", {}, draft && h(Drafts, { context, loop, iterations }), children),
  );
}

function diagram(loop, active) {
  if (!loop) return null;
  const parts = (loop.parties ?? loop.steps ?? [...loop.propose, ...loop.measure]).filter((part) => part.listed !== false);
  const check = (each) => (typeof each === "string" ? h("code", {}, each) : each.marker ? ["a reply says ", h("code", {}, each.marker)] : each.judge ? "a judge agrees" : "a function agrees");
  const until = (loop.until ?? []).map((each, at) => [at > 0 && " and ", check(each)]);
  const again = until.length ? ["again until ", until] : loop.over || loop.file || loop.files ? "again for each item" : "again, up to the cap";
  return h(
    "div",
    { class: "ring" },
    h("ol", {}, parts.map((part) => h("li", { "aria-current": active.includes(part.id ?? part.name) ? "step" : null }, part.id ?? part.name))),
    h("p", {}, h("span", {}, "↺ ", again)),
  );
}
