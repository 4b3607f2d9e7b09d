// Score and cost by iteration: two panels over one axis.

import { h, useLayoutEffect, useRef, useState } from "./dom.js";
import { capital, dollars, number, rounded } from "./words.js";

const MOST_COLUMNS = 80;
const [TOP, SCORES, GAP, COSTS, AXIS] = [34, 130, 44, 64, 26];

/** A long loop's costs are drawn in groups, each with its mean. Every score is drawn. */
function columnsOf(iterations) {
  const size = Math.ceil(iterations.length / MOST_COLUMNS);
  const columns = [];
  for (let first = 0; first < iterations.length; first += size) {
    const group = iterations.slice(first, first + size);
    const usd = group.some((each) => each.usd === null) ? null : group.reduce((sum, each) => sum + Number(each.usd), 0) / group.length;
    columns.push({ ...(group.find((each) => each.best) ?? group[0]), usd, first: group[0].iteration, last: group.at(-1).iteration });
  }
  return columns;
}

export const extent = (numbers) => [numbers.reduce((a, b) => Math.min(a, b), Infinity), numbers.reduce((a, b) => Math.max(a, b), -Infinity)];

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
  const scored = iterations.filter((each) => each.score !== null);
  const scores = scored.map((each) => each.score);
  const [low, high] = extent([0, ...scores]);
  const dearest = Math.max(...columns.map((each) => each.usd));
  const left = Math.max(dollars(dearest).length, rounded(high).length, rounded(low).length) * 7 + 14;
  const step = (width - left) / columns.length;
  const floor = TOP + (scores.length ? SCORES + GAP : 0) + COSTS;
  const x = (at) => left + step * (at + 0.5);
  const perColumn = columns[0].last - columns[0].first + 1;
  const xOf = ({ iteration }) => left + (step * (iteration - 0.5)) / perColumn;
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
    const hasDot = each.score !== null && (each.best || !grouped);
    return h(
      "g",
      { class: kind, onclick: () => each.ended && choose?.(each.iteration) },
      h("title", {}, `${name}: ${hasDot ? `score ${each.score}, ` : ""}${dollars(each.usd)}`),
      h("rect", { x: x(at) - step / 2, y: TOP - 28, width: step, height: floor - TOP + 28 + AXIS, rx: 6, class: "band" }),
      h("rect", { x: x(at) - bar / 2, y: floor - height, width: bar, height, rx: 2, class: "bar" }),
      hasDot && h("circle", { cx: xOf(each), cy: y(each.score), r: each.best ? 7 : step > 14 ? 4.5 : 2.5 }),
      hasDot && (each.best || step > rounded(each.score).length * 7 + 16) &&
        label(Math.min(xOf(each), width - 44), y(each.score) - 13, each.best ? `★ ${rounded(each.score)} best` : rounded(each.score), "value"),
      at % every === 0 && label(x(at), floor + 18, number(each.first), "step"),
    );
  }

  const points = scored.map((each) => `${xOf(each)},${y(each.score)}`);
  const best = columns.find((each) => each.best);
  return h(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${floor + AXIS}`, role: "img", "aria-label": `Score and cost by ${unit}.${best ? ` ${capital(unit)} ${best.iteration} is kept.` : ""}` },
    scores.length > 0 && [label(0, 14, "Score", "name"), rule(y(high), rounded(high)), rule(y(low), rounded(low)), h("polyline", { points: points.join(" ") })],
    label(0, floor - COSTS - 16, columns.some((each) => each.usd === null) ? "Cost, where known" : grouped ? "Mean cost" : "Cost", "name"),
    dearest > 0 && rule(floor - COSTS, dollars(dearest)),
    rule(floor, "$0"),
    columns.map(column),
  );
}
