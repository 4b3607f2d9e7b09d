// What a run came to: why it failed, its loops, and its output.

import { choose, runLink } from "./address.js";
import { get, post } from "./api.js";
import { branchCard } from "./branch.js";
import { card, check, h, useState } from "./dom.js";
import { entry } from "./entries.js";
import { Items, isPlan } from "./items.js";
import { trouble, useLoaded } from "./live.js";
import { Loops } from "./loops.js";
import { errorText, log } from "./output.js";
import { writing } from "./speech.js";
import { Entries } from "./timeline.js";
import { body, shown } from "./values.js";
import { counted, dollars, prose } from "./words.js";

const LONGEST_MARKDOWN = 100000;
const LARGE_BATCH = 200;

export function Overview({ context }) {
  const { run, flow } = context;
  // The flow says which view fits. Without it, one view would be drawn and then replaced.
  if (run.repository && !flow) return null;
  const output = h(Output, { context });
  const plan = run.loops.findLast((loop) => isPlan(flow, loop));
  const top = [run.error && h(Failure, { context }), run.repository && branchCard(run)];
  if (plan) return [top, h(Items, { context: { ...context, values: { loop: plan.path, ...context.values } } }), writing(context.speech), output];
  if (run.loops.length) return [top, h(Loops, { context, loops: run.loops }, writing(context.speech), output)];
  return [top, run.program && h(Program, { context }), output, h("div", { class: "reading" }, h(Entries, { context, only: {} }))];
}

/** In a loop, the entries just before the failure are shown with it. Elsewhere they are on this page already. */
function Failure({ context }) {
  const { error, loops } = context.run;
  // In a batch, what came just before may be another item's.
  const under = context.run.items && error.path?.replace(/\/[^/]*$/, "");
  const only = { under, kind: ["turn", "command", "function", "wait", "answer"], limit: 2 };
  const { data } = useLoaded(error, context.stamp, () => (loops.length ? get(`${context.path}/timeline`, only) : []));
  return h(
    "section",
    { class: "card failure" },
    h("h2", {}, "Why it failed ", h("code", { class: "muted" }, error.code)),
    errorText(error.message),
    data?.length > 0 && h("div", { class: "review" }, h("h3", {}, "What happened last, which need not be the cause"), data.map((each) => entry(context, each))),
    h("a", { class: "further", href: runLink(context.id, ["timeline"], { under }) }, "All that led to it"),
  );
}

function Program({ context }) {
  const { program } = context.run;
  const { data } = useLoaded(context.path, program, () => get(`${context.path}/timeline`, { kind: "program", limit: 1 }));
  const printed = data?.[0]?.data.output;
  return card(
    "The program",
    h("p", {},
      program.exit_code !== null && `It exited with status ${program.exit_code}. `,
      `It made ${counted(program.calls, "call")}`,
      program.replayed_calls ? `, with ${program.replayed_calls} replayed, which saved ${dollars(program.reused_usd)}. ` : ". ",
      program.difference && prose(program.difference)),
    printed ? [h("h3", {}, "What it printed"), log(printed)] : data && printed === null && h("p", { class: "muted" }, "What it printed to a terminal is not kept."),
  );
}

const built = (node) => (typeof node === "string" ? node : h(node[0], node[1], node.slice(2).map(built)));

function Output({ context: { path, run, stamp, values } }) {
  const [isAskedFor, setAskedFor] = useState(false);
  const isPlain = Boolean(values.plain);
  const isHeldBack = run.items?.total > LARGE_BATCH && !isAskedFor;
  const { data, error } = useLoaded([path, isHeldBack], stamp, async (last) => {
    const output = isHeldBack ? null : (await get(`${path}/output`)).output;
    // The rest of a talk's value is the conversation, and that of an `optimize` has its own card.
    const isGain = run.gains.length > 0 && output?.start_score !== undefined;
    const value = output?.transcript && typeof output.final === "string" ? output.final : isGain ? output.value : output;
    if (last && value === last.value) return last;
    const isProse = typeof value === "string" && value.length < LONGEST_MARKDOWN;
    return { value, tree: isProse ? await post("help/markdown", { text: value }) : null };
  });
  const title = run.status !== "completed" ? "Best output so far" : run.verdict === "not_passed" ? `Output, ${run.items ? "not all of which passed" : "which did not pass"}` : "Output";
  if (isHeldBack) return card(title, h("button", { class: "choice", onclick: () => setAskedFor(true) }, "Show the output"));
  if (!data || [data.value].flat().every((part) => part === null)) return trouble(error);
  return h(
    "section",
    { class: "card" },
    h("div", { class: "heading" }, h("h2", {}, title), data.tree && check("Plain text", isPlain, (plain) => choose({ plain }))),
    h("div", { class: "output" }, data.tree && !isPlain ? h("div", { class: "markdown" }, data.tree.map(built)) : shown(data.value, body)),
  );
}
