// An `optimize`: what was gained, the score by try, and each try's reason and changes.

import { changed, choose, runLink } from "./address.js";
import { get } from "./api.js";
import { taking } from "./branch.js";
import { Cases } from "./cases.js";
import { Fitted } from "./chart.js";
import { fileDiffs, marked } from "./diffs.js";
import { check, empty, h, pages } from "./dom.js";
import { trouble, useLoaded } from "./live.js";
import { errorText, readableLines } from "./output.js";
import { interval, nameOf, plot } from "./plot.js";
import { body } from "./values.js";
import { badge, counted, dollars, excerpt, prose, rounded } from "./words.js";

const PAGE = 50;

/** A command's last line says the most. */
function gist(reason) {
  const [first, ...rest] = readableLines(reason.trim());
  return rest.length ? `${first.slice(0, 60)} … ${excerpt(rest.at(-1), 100)}` : excerpt(first, 160);
}

const badges = (made) => [badge(made.kept ? "kept" : "discarded"), made.suspect && [" ", badge("suspect")]];

function show(made) {
  choose({ try: nameOf(made) });
  document.querySelector(".try").scrollIntoView({ block: "nearest" });
}

export function Tries({ context, loop, head, children }) {
  const { values, run } = context;
  const { data: tries = [], error } = useLoaded(loop.path, context.stamp, () => get(`${context.path}/tries`, { loop: loop.path }));
  const gain = run.gains.find((each) => each.loop === loop.path);
  const chosen = values.try ? tries.find((made) => nameOf(made) === values.try) : (tries.findLast((made) => made.kept) ?? tries.at(-1));
  const listed = tries.filter((made) => made.kept || !values.kept).toReversed();
  const skipped = Number(values.skip ?? 0);
  const row = (made) =>
    h("li", { key: nameOf(made) }, h("button", { class: "choice", "aria-current": made === chosen ? "true" : null, onclick: () => show(made) },
      h("span", {}, h("strong", {}, nameOf(made)), " ", badges(made), made.score !== null && ` score ${rounded(made.score)}`),
      h("small", {}, made.reason ? prose(gist(made.reason)) : excerpt(made.summary, 140))));
  const base = chosen && tries.findLast((made) => made.kept && made.iteration < chosen.iteration);
  return [
    trouble(error),
    gain && h(Gained, { context, loop, gain }),
    h("div", { class: "columns" },
      h("div", {},
        h("section", { class: "card" }, head, tries.length > 0 && h(Fitted, { draw: (width) => plot({ tries, gain, chosen, show }, width) })),
        tries.length > 0 && h("section", { class: "card" },
          h("div", { class: "heading" },
            h("h2", {}, "Tries ", h("span", { class: "muted" }, `${tries.filter((made) => made.kept).length} of ${tries.length} kept`)),
            check("Only those kept", Boolean(values.kept), (kept) => choose({ kept, skip: null }))),
          h("ol", { class: "tries" }, listed.slice(skipped, skipped + PAGE).map(row)),
          pages(skipped > 0 && ["Newer", changed({ skip: skipped - PAGE })], listed.length > skipped + PAGE && ["Older", changed({ skip: skipped + PAGE })]))),
      h("div", {},
        chosen ? h(Try, { context, loop, made: chosen, base }) : values.try && tries.length > 0 && h("section", { class: "card try" }, empty(`There is no try ${values.try}.`)),
        children)),
  ];
}

function Gained({ context, loop, gain }) {
  const bounds = gain.held_out ?? gain;
  const hasInterval = gain.iteration > 0 && bounds.low !== null;
  const hasCases = hasInterval && gain.start_samples.length === 0;
  return h(
    "section",
    { class: "card gain" },
    h("h2", {}, loop.stop_reason ? "What was gained " : "What is gained so far ", badge(loop.gain)),
    h("div", { class: "columns" },
      h("div", {},
        h("p", { class: "claim" }, prose(gain.explanation)),
        gain.suspect && h("p", { class: "refusal" }, prose(`Suspect. ${gain.suspect}`)),
        hasInterval && h(Fitted, { draw: (width) => interval(bounds, width) })),
      h("div", {}, taking(gain))),
    hasCases && h(Cases, { context, loop, stamp: gain }),
  );
}

function Try({ context, loop, made, base }) {
  const under = `${loop.path}[${made.iteration}]/try.${made.candidate}`;
  const { data, error } = useLoaded(under, null, () => get(`${context.path}/diff`, { loop: loop.path, first: base ? nameOf(base) : "0", second: nameOf(made) }));
  const facts = [
    made.score !== null && `score ${rounded(made.score)}`,
    made.samples.length > 1 ? `samples ${made.samples.map(rounded).join(", ")}` : made.samples.length === 1 && "measured once",
    made.cases > 0 && `measured on ${counted(made.cases, "case")}`,
    dollars(made.usd),
  ];
  return h(
    "section",
    { class: "card try" },
    h("h2", {}, `Try ${nameOf(made)} `, badges(made)),
    h("p", { class: "muted" }, facts.filter(Boolean).join(" · ")),
    made.suspect && [h("h3", {}, "Why it is suspect"), h("div", { class: "text" }, prose(made.suspect))],
    made.reason && [h("h3", {}, "Why it was not kept"), errorText(made.reason)],
    (made.commit || error) && made.summary && [h("h3", {}, "What it said it did"), body(made.summary)],
    error && (made.commit || error.code !== "BAD_INPUT" ? trouble(error) : h("p", { class: "muted" }, "It left no changes to show.")),
    data && [h("h3", {}, `Changes since ${base ? `try ${nameOf(base)}` : "the start"}`), made.commit ? fileDiffs(data.files) : marked(data.changes)],
    made.cases > 0 && h(Cases, { context, loop, of: nameOf(made) }),
    h("a", { class: "further", href: runLink(context.id, ["timeline"], { under }) }, "All that happened in this try"),
  );
}
