// Score and cost by iteration: two panels over one axis.

import { h, useLayoutEffect, useRef, useState } from "./dom.js";
import { capital, dollars, number } from "./words.js";

const MOST_COLUMNS = 80;
const [TOP, SCORES, GAP, COSTS, AXIS] = [34, 130, 44, 64, 26];

/** A long loop is drawn in groups: each one's best score, and its mean cost. */
function columnsOf(iterations) {
  const size = Math.ceil(iterations.length / MOST_COLUMNS);
  const columns = [];
  for (let first = 0; first < iterations.length; first += size) {
    const group = iterations.slice(first, first + size);
    const top = group.find((each) => each.best) ?? group.reduce((best, each) => ((each.score ?? -Infinity) > (best.score ?? -Infinity) ? each : best));
    const usd = group.some((each) => each.usd === null) ? null : group.reduce((sum, each) => sum + Number(each.usd), 0) / group.length;
    columns.push({ ...top, usd, first: group[0].iteration, last: group.at(-1).iteration });
  }
  return columns;
}

/** `draw` is given the width that there is. */
export function Fitted({ draw }) {
  const [box, [width, setWidth]] = [useRef(), useState(0)];
  useLayoutEffect(() => {
    const observer = new ResizeObserver(([entry]) => setWidth(entry.contentRect.width));
    setWidth(box.current.clientWidth);
    observer.observe(box.current);
    return () => observer.disconnect();
  }, []);
  return h("div", { ref: box }, width > 0 && draw(width));
}

export function chart(iterations, { unit, width, chosen, choose }) {
  const columns = columnsOf(iterations);
  const scores = columns.map((each) => each.score).filter((score) => score !== null);
  const [low, high] = [Math.min(0, ...scores), Math.max(...scores, 0)];
  const dearest = Math.max(...columns.map((each) => each.usd));
  const left = Math.max(dollars(dearest).length, number(high).length) * 7 + 14;
  const step = (width - left) / columns.length;
  const floor = TOP + (scores.length ? SCORES + GAP : 0) + COSTS;
  const x = (at) => left + step * (at + 0.5);
  const y = (score) => TOP + SCORES * (1 - (score - low) / (high - low || 1));
  const label = (across, down, words, kind) => h("text", { x: across, y: down, class: kind }, words);
  const rule = (down, words) => [h("line", { x1: left, x2: width, y1: down, y2: down, class: "rule" }), label(left - 8, down + 4, words, "tick")];
  const grouped = columns.length < iterations.length;
  const every = Math.ceil((number(iterations.length).length * 7 + 16) / step);

  function column(each, at) {
    const name = each.first === each.last ? `${capital(unit)} ${each.first}` : `${capital(unit)}s ${each.first} to ${each.last}`;
    const height = dearest ? (COSTS * each.usd) / dearest : 0;
    const bar = Math.min(step * 0.6, 44);
    const kind = `column${each.best ? " best" : ""}${chosen >= each.first && chosen <= each.last ? " chosen" : ""}${choose && each.ended ? " choosable" : ""}`;
    const marked = each.score !== null && (each.best || step > 30);
    return h(
      "g",
      { class: kind, onclick: () => each.ended && choose?.(each.iteration) },
      h("title", {}, `${name}: ${each.score === null ? "" : `score ${each.score}, `}${dollars(each.usd)}`),
      h("rect", { x: x(at) - step / 2, y: TOP - 28, width: step, height: floor - TOP + 28 + AXIS, rx: 6, class: "band" }),
      h("rect", { x: x(at) - bar / 2, y: floor - height, width: bar, height, rx: 2, class: "bar" }),
      each.score !== null && h("circle", { cx: x(at), cy: y(each.score), r: each.best ? 7 : step > 14 ? 4.5 : 2.5 }),
      marked && label(Math.min(x(at), width - 34), y(each.score) - 13, each.best ? `★ ${number(each.score)} best` : number(each.score), "value"),
      at % every === 0 && label(x(at), floor + 18, number(each.first), "step"),
    );
  }

  const points = columns.flatMap((each, at) => (each.score === null ? [] : `${x(at)},${y(each.score)}`));
  const best = columns.find((each) => each.best);
  return h(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${floor + AXIS}`, role: "img", "aria-label": `Score and cost by ${unit}.${best ? ` ${capital(unit)} ${best.iteration} is kept.` : ""}` },
    scores.length > 0 && [label(0, 14, "Score", "name"), rule(y(high), number(high)), rule(y(low), number(low)), h("polyline", { points: points.join(" ") })],
    label(0, floor - COSTS - 16, columns.some((each) => each.usd === null) ? "Cost, where known" : grouped ? "Mean cost" : "Cost", "name"),
    dearest > 0 && rule(floor - COSTS, dollars(dearest)),
    rule(floor, "$0"),
    columns.map(column),
  );
}
