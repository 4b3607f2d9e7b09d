// How a batch went: its counts, and the spread of its scores.

import { runLink } from "./address.js";
import { get } from "./api.js";
import { Fitted } from "./chart.js";
import { h } from "./dom.js";
import { trouble, useLoaded } from "./live.js";
import { counted, number, rounded } from "./words.js";

const [TOP, HEIGHT, AXIS, SIDE] = [40, 120, 26, 34];
const WIDEST_BAR = 48;

export function Spread({ context, loop }) {
  const { data: spread, error } = useLoaded(loop.path, context.stamp, () => get(`${context.path}/items/spread`, { loop: loop.path }));
  const to = (label, values) => h("a", { class: "further", href: runLink(context.id, ["items"], { loop: loop.path, ...values }) }, label);
  const hasScores = spread?.ranges.length > 0;
  return [
    trouble(error),
    loop.items && h("p", { class: "counts" }, counts(loop.items)),
    hasScores && h(Fitted, { draw: (width) => histogram(spread, width) }),
    hasScores && spread.unscored > 0 && h("small", {}, `The chart and the mean leave out ${counted(spread.unscored, "item")} with no score.`),
    h("div", { class: "row links" },
      to("See each item"),
      hasScores && to("Worst first", { order: "worst" }),
      loop.items?.failed > 0 && to("Those that did not pass", { failed: true })),
  ];
}

function counts({ total, passed, unchecked, failed }) {
  const parts = [[passed - unchecked, "passed"], [unchecked, "done, with no check"], [failed, "did not pass"], [total - passed - failed, "left"]];
  return parts.filter(([count]) => count > 0).map(([count, words]) => `${number(count)} ${words}`).join(" · ");
}

function histogram({ ranges, mean, lower_is_better }, width) {
  const [low, high] = [ranges[0].low, ranges.at(-1).high];
  const tallest = Math.max(...ranges.map((each) => each.items));
  const x = (score) => SIDE + (width - 2 * SIDE) * (high === low ? 0.5 : (score - low) / (high - low));
  const gaps = ranges.slice(1).map((each, at) => x(each.low) - x(ranges[at].low));
  const thickness = Math.max(3, Math.min(WIDEST_BAR, ...gaps) - 2);
  const floor = TOP + HEIGHT;
  function bar(range) {
    const middle = (x(range.low) + x(range.high)) / 2;
    const height = (HEIGHT * range.items) / tallest;
    const scores = range.low === range.high ? rounded(range.low) : `${rounded(range.low)} to ${rounded(range.high)}`;
    return range.items > 0 && h("g", { class: "range" },
      h("title", {}, `${counted(range.items, "item")} scored ${scores}`),
      h("rect", { x: middle - thickness / 2, y: floor - height, width: thickness, height, rx: 2 }),
      thickness > number(range.items).length * 7 && h("text", { x: middle, y: floor - height - 5 }, number(range.items)));
  }
  const labelled = ranges.every((each) => each.low === each.high && thickness > rounded(each.low).length * 7) ? ranges.map((each) => each.low) : [low, high];
  return h(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${floor + AXIS}`, role: "img", "aria-label": `Scores from ${rounded(low)} to ${rounded(high)}, with a mean of ${rounded(mean)}.` },
    ranges.map(bar),
    h("line", { x1: 0, x2: width, y1: floor, y2: floor, class: "rule" }),
    h("line", { x1: x(mean), x2: x(mean), y1: 20, y2: floor, class: "mean" }),
    h("text", { x: Math.min(Math.max(x(mean), 110), width - 110), y: 14, class: "value" }, `Mean ${rounded(mean)}${lower_is_better ? ", lower is better" : ""}`),
    [...new Set(labelled)].map((score) => h("text", { x: x(score), y: floor + 18 }, rounded(score))),
  );
}
