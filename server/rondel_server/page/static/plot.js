// The pictures of an `optimize`: the score of each try, and the interval of the gain.

import { extent } from "./chart.js";
import { h } from "./dom.js";
import { rounded } from "./words.js";

const [TOP, HEIGHT, BOTTOM] = [16, 170, 44];

export const nameOf = (made) => `${made.iteration}.${made.candidate}`;

/** A dot for each try, a small point for each sample, and a line for the best so far. */
export function plot({ tries, gain, chosen, show }, width) {
  const start = gain?.start_score ?? null;
  const startSamples = gain?.start_samples ?? [];
  const scores = [start, ...startSamples, ...tries.flatMap((made) => [made.score, ...made.samples])].filter((score) => score !== null);
  if (!scores.length) return null;
  const [low, high] = extent(scores);
  const left = Math.max(rounded(low).length, rounded(high).length, 8) * 7 + 14;
  const step = (width - left) / (tries.length + 1);
  const x = (at) => left + step * (at + 0.5);
  const y = (score) => (score === null ? TOP + HEIGHT + 20 : TOP + HEIGHT * (high === low ? 0.5 : 1 - (score - low) / (high - low)));
  const rule = (score, words) => [h("line", { x1: left, x2: width, y1: y(score), y2: y(score), class: "rule" }), h("text", { x: left - 8, y: y(score) + 4, class: "tick" }, words)];
  const points = (samples, at) =>
    samples.length > 1 && samples.map((score, n) => h("circle", { class: "sample", cx: x(at) + Math.min(10, step / 3) * (n % 2 ? 1 : -1), cy: y(score), r: 2.5 }));
  const climb = tries.flatMap((made, at) => (made.kept && made.score !== null ? [[x(at + 1), y(made.score)]] : []));
  const steps = (start === null ? climb : [[x(0), y(start)], ...climb]).map(([across, down], at) => (at ? `H${across}V${down}` : `M${across},${down}`));
  const dot = (made, at) =>
    h("g", { class: `dot ${made.suspect ? "suspect" : made.kept ? "best" : "discarded"} ${made === chosen ? "chosen" : ""}`, onclick: () => show(made) },
      h("title", {}, `Try ${nameOf(made)}: ${made.score === null ? "no score" : rounded(made.score)}`),
      step > 28 && h("text", { x: x(at + 1), y: TOP + HEIGHT + BOTTOM - 4 }, nameOf(made)),
      h("circle", { cx: x(at + 1), cy: y(made.score), r: made.kept || step > 12 ? 5 : 2.5 }));
  return [
    h("svg", { class: "chart", viewBox: `0 0 ${width} ${TOP + HEIGHT + BOTTOM}`, role: "img", "aria-label": "The score of each try. The list below has the same." },
      rule(high, rounded(high)),
      high > low && rule(low, rounded(low)),
      tries.some((made) => made.score === null) && rule(null, "No score"),
      steps.length > 0 && h("path", { d: `${steps.join("")}H${width}`, class: "climb" }),
      points(startSamples, 0),
      tries.map((made, at) => points(made.samples, at + 1)),
      start !== null && [h("circle", { cx: x(0), cy: y(start), r: 4 }), h("text", { x: Math.max(x(0), left + 12), y: TOP + HEIGHT + BOTTOM - 4 }, "start")],
      tries.map(dot)),
    h("small", {},
      "Filled tries were kept, and hollow ones were not. The line is the best so far.",
      [startSamples, ...tries.map((made) => made.samples)].some((samples) => samples.length > 1) && " The small points are samples, and their scatter is the noise.",
      tries.some((made) => made.cases) && " A try's score is over the cases that it was measured on, which may be few."),
  ];
}

/** A gain is shown only if all of its interval is on the better side of zero. */
export function interval({ low, high }, width) {
  const reach = Math.max(Math.abs(low), Math.abs(high)) || 1;
  const x = (gain) => width / 2 + ((width / 2 - 12) * gain) / reach;
  return h(
    "svg",
    { class: "chart interval", viewBox: `0 0 ${width} 48`, "aria-hidden": "true" },
    h("line", { x1: 0, x2: width, y1: 14, y2: 14, class: "rule" }),
    h("line", { x1: x(low), x2: x(high), y1: 14, y2: 14, class: low > 0 ? "span shown" : "span" }),
    h("line", { x1: x(0), x2: x(0), y1: 2, y2: 28, class: "mean" }),
    h("text", { x: 0, y: 42, class: "name" }, "Worse"),
    h("text", { x: x(0), y: 42 }, "No change"),
    h("text", { x: width, y: 42, class: "name tick" }, "Better"),
  );
}
