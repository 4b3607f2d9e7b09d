// An `optimize`: what was gained, the score by try, and each try's reason and changes.

import { changed, choose, runLink } from "./address.js";
import { get } from "./api.js";
import { Fitted } from "./chart.js";
import { card, check, h, pages } from "./dom.js";
import { marked } from "./drafts.js";
import { trouble, useLoaded } from "./live.js";
import { body, code } from "./values.js";
import { badge, counted, dollars, prose, rounded } from "./words.js";

const PAGE = 50;
const [TOP, HEIGHT, BOTTOM] = [16, 170, 44];
const MOST_LINES = 2000;

const nameOf = (made) => `${made.iteration}.${made.candidate}`;

/** A command's last line says the most. */
function gist(reason) {
  const [first, ...rest] = reason.trim().split("\n");
  return rest.length ? `${first.slice(0, 60)} … ${rest.at(-1).slice(0, 100)}` : first.slice(0, 160);
}

export function Tries({ context, loop, head, children }) {
  const { values, run } = context;
  const { data: tries = [], error } = useLoaded(loop.path, [loop, run.cost, run.gains, run.status], () => get(`${context.path}/tries`, { loop: loop.path }));
  const gain = run.gains.find((each) => each.loop === loop.path);
  const chosen = tries.find((made) => nameOf(made) === values.try) ?? tries.findLast((made) => made.kept) ?? tries.at(-1);
  const listed = tries.filter((made) => made.kept || !values.kept).toReversed();
  const skipped = Number(values.skip ?? 0);
  const row = (made) =>
    h("li", { key: nameOf(made) }, h("button", { "aria-current": made === chosen ? "true" : null, onclick: () => show(made) },
      h("span", {}, h("strong", {}, nameOf(made)), " ", badge(made.kept ? "kept" : "discarded"), made.score !== null && ` score ${rounded(made.score)}`),
      h("small", {}, made.reason ? prose(gist(made.reason)) : made.summary.slice(0, 140))));
  return [
    trouble(error),
    gain && gained(gain, tries),
    h("div", { class: "columns" },
      h("div", {},
        h("section", { class: "card" }, head, tries.length > 0 && h(Fitted, { draw: (width) => plot(tries, gain?.start_score ?? null, chosen, width) })),
        tries.length > 0 && h("section", { class: "card" },
          h("div", { class: "heading" }, h("h2", {}, "Tries"), check("Only those kept", Boolean(values.kept), (kept) => choose({ kept, skip: null }))),
          h("ol", { class: "tries" }, listed.slice(skipped, skipped + PAGE).map(row)),
          pages(skipped > 0 && ["Newer", changed({ skip: skipped - PAGE })], listed.length > skipped + PAGE && ["Older", changed({ skip: skipped + PAGE })]))),
      h("div", {}, chosen && h(Try, { context, loop, made: chosen, base: tries.findLast((made) => made.kept && made.iteration < chosen.iteration) }), children)),
  ];
}

function show(made) {
  choose({ try: nameOf(made) });
  document.querySelector(".try").scrollIntoView({ block: "nearest" });
}

function gained(gain, tries) {
  const { score, start_score: start, low, high } = gain.held_out ?? gain;
  const scores = score === null || start === null ? "" : `The score went from ${rounded(start)} to ${rounded(score)}${gain.held_out ? " on the held-out cases" : ""}. `;
  const kept = `${tries.filter((made) => made.kept).length} of ${tries.length} ${tries.length === 1 ? "try was" : "tries were"} kept. `;
  return card(
    "What was gained",
    h("p", {},
      gain.improved ? scores + kept : gain.iteration ? `No gain could be shown. ${kept}` : "No try has beaten the start. ",
      gain.iteration > 0 && low !== null && `The gain is between ${rounded(low)} and ${rounded(high)} (95% interval). `,
      gain.evidence && prose(`${gain.evidence} `),
      !gain.meets_require && prose("The best does not meet `require`. "),
      gain.branch && ["The best is on the branch ", h("code", {}, gain.branch), " of ", h("code", {}, gain.repo), `, with ${counted(gain.files_changed, "file")} changed.`]),
    gain.suspect && h("p", { class: "refusal" }, prose(`Suspect. ${gain.suspect}`)),
    gain.test_settings.length > 0 && h("p", { class: "refusal" }, `It changed files that can configure tests: ${gain.test_settings.join(", ")}.`),
    gain.notes.map((note) => h("p", { class: "muted" }, prose(note))),
  );
}

/** A dot for each try, a band over the range of its samples, and a line for the best so far. */
function plot(tries, start, chosen, width) {
  const scores = [start, ...tries.flatMap((made) => [made.score, ...made.samples])].filter((score) => score !== null);
  if (!scores.length) return null;
  const [low, high] = [scores.reduce((a, b) => Math.min(a, b)), scores.reduce((a, b) => Math.max(a, b))];
  const left = Math.max(rounded(low).length, rounded(high).length, 8) * 7 + 14;
  const step = (width - left) / (tries.length + 1);
  const x = (at) => left + step * (at + 0.5);
  const y = (score) => (score === null ? TOP + HEIGHT + 20 : TOP + HEIGHT * (high === low ? 0.5 : 1 - (score - low) / (high - low)));
  const rule = (score, words) => [h("line", { x1: left, x2: width, y1: y(score), y2: y(score), class: "rule" }), h("text", { x: left - 8, y: y(score) + 4, class: "tick" }, words)];
  const climb = tries.flatMap((made, at) => (made.kept && made.score !== null ? [[x(at + 1), y(made.score)]] : []));
  const steps = (start === null ? climb : [[x(0), y(start)], ...climb]).map(([across, down], at) => (at ? `H${across}V${down}` : `M${across},${down}`));
  const dot = (made, at) =>
    h("g", { class: `dot ${made.kept ? "best" : "discarded"} ${made === chosen ? "chosen" : ""}`, onclick: () => show(made) },
      h("title", {}, `Try ${nameOf(made)}: ${made.score === null ? "no score" : rounded(made.score)}`),
      made.samples.length > 1 && h("line", { x1: x(at + 1), x2: x(at + 1), y1: y(Math.min(...made.samples)), y2: y(Math.max(...made.samples)), class: "noise", "stroke-width": Math.min(18, step) }),
      step > 28 && h("text", { x: x(at + 1), y: TOP + HEIGHT + BOTTOM - 4 }, nameOf(made)),
      h("circle", { cx: x(at + 1), cy: y(made.score), r: made.kept || step > 12 ? 5 : 2.5 }));
  return [
    h("svg", { class: "chart", viewBox: `0 0 ${width} ${TOP + HEIGHT + BOTTOM}`, role: "img", "aria-label": "The score of each try. The list below has the same." },
      rule(high, rounded(high)), high > low && rule(low, rounded(low)), tries.some((made) => made.score === null) && rule(null, "No score"),
      steps.length > 0 && h("path", { d: `${steps.join("")}H${width}`, class: "climb" }),
      start !== null && [h("circle", { cx: x(0), cy: y(start), r: 4 }), h("text", { x: Math.max(x(0), left + 12), y: TOP + HEIGHT + BOTTOM - 4 }, "start")],
      tries.map(dot)),
    h("small", {}, "Green tries were kept, and hollow ones were not. The line is the best so far.", tries.some((made) => made.samples.length > 1) && " A band spans a try's samples, which shows the noise."),
  ];
}

function Try({ context, loop, made, base }) {
  const under = `${loop.path}[${made.iteration}]/try.${made.candidate}`;
  const { data, error } = useLoaded(under, null, () => get(`${context.path}/diff`, { loop: loop.path, first: base ? nameOf(base) : "0", second: nameOf(made) }));
  const facts = [made.score !== null && `score ${rounded(made.score)}`, made.samples.length > 1 ? `samples ${made.samples.map(rounded).join(", ")}` : made.samples.length === 1 && "measured once", dollars(made.usd)];
  return h(
    "section",
    { class: "card try" },
    h("h2", {}, `Try ${nameOf(made)} `, badge(made.kept ? "kept" : "discarded")),
    h("p", { class: "muted" }, facts.filter(Boolean).join(" · ")),
    made.reason && [h("h3", {}, "Why it was not kept"), h("div", { class: "text" }, prose(made.reason))],
    (made.commit || error) && made.summary && [h("h3", {}, "What it said it did"), body(made.summary)],
    error && (made.commit ? trouble(error) : h("p", { class: "muted" }, "It left no changes to show.")),
    data && [
      h("h3", {}, `Changes since ${base ? `try ${nameOf(base)}` : "the start"}`),
      made.commit ? data.files.map(fileDiff) : marked(data.changes),
    ],
    h("a", { class: "further", href: runLink(context.id, ["timeline"], { under }) }, "All that happened in this try"),
  );
}

function fileDiff({ path, patch }, at) {
  const all = patch.trimEnd().split("\n");
  const lines = all.slice(Math.max(all.findIndex((line) => line.startsWith("@@")), 1));
  const line = (text) => h({ "+": "ins", "-": "del" }[text[0]] ?? "span", { class: text.startsWith("@@") ? "muted" : null }, `${text}\n`);
  const content = lines.length > MOST_LINES ? code(patch) : h("div", { class: "text code block patch" }, lines.map(line));
  return h("details", { key: path, open: at < 5 }, h("summary", {}, h("code", {}, path)), content);
}
