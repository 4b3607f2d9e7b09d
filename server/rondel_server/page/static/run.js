// One run: what holds on every tab, and the tabs.

import { Actions } from "./actions.js";
import { runLink } from "./address.js";
import { get, post, runPath } from "./api.js";
import { Approvals } from "./approvals.js";
import { Compare } from "./compare.js";
import { card, empty, few, figures, h } from "./dom.js";
import { Item } from "./item.js";
import { Items } from "./items.js";
import { Ledger } from "./ledger.js";
import { stampOf, trouble, useLoaded, useTicks, useTitle } from "./live.js";
import { Overview } from "./overview.js";
import { useSpeech } from "./speech.js";
import { Timeline } from "./timeline.js";
import { code, shown } from "./values.js";
import { Waits, openBatches } from "./waits.js";
import { badge, badgesOf, capital, counted, dollars, excerpt, number, prose, span, spend, tags, when } from "./words.js";

// The run's own sentences name a command, where the page has a button.
const WAITS = { approval: "It waits for your answer.", unpause: "It is paused." };
const TABS = { overview: Overview, timeline: Timeline, items: Items, compare: Compare, ledger: Ledger, flow: Flow };
const OF_BATCHES = ["items", "compare"];
const MOST_WARNINGS = 3;
const MOST_FORKS = 3;

export function Run({ id, rest: [wanted, index], values }) {
  const path = runPath(id);
  const [ticks, refresh] = useTicks(2000);
  const { data: run, error } = useLoaded(id, ticks, () => get(path, { brief: true }));
  const { data: flow } = useLoaded([id, run?.deleted], null, () => (run?.deleted === false ? get(`${path}/flow`) : null));
  const speech = useSpeech(id, run, refresh);
  useTitle(run ? `${run.flow} ${id}` : id);
  if (!run) return error && [trouble(error), empty(h("a", { href: "#/" }, "See all runs"))];

  const stamp = stampOf(run);
  const context = { id, path, run, flow, values, stamp, ticks, speech, refresh };
  const names = Object.keys(TABS).filter((name) => run.items || !OF_BATCHES.includes(name));
  const tab = Object.hasOwn(TABS, wanted ?? "") ? wanted : wanted === "conversation" ? "timeline" : "overview";
  const steers = run.steers.filter((each) => each.state !== "sent");
  return [
    trouble(error),
    h("div", { class: "heading" }, heading(run), h(Actions, { context })),
    h("p", { class: "why", role: "status" },
      prose(WAITS[run.waiting_for] ?? run.explanation),
      steers.map((each) => ` The steer “${excerpt(each.text, 80)}” ${each.state === "waiting" ? "is waiting for the next turn" : "was not used"}.`)),
    h(Approvals, { context }),
    h(Waits, { context }),
    figures(facts(run)),
    few(run.warnings, MOST_WARNINGS, "warnings", (some) => some.map((each) => h("p", { class: "notice warning" }, prose(each)))),
    h("nav", { class: "tabs", "aria-label": "This run" },
      names.map((name) => h("a", { key: name, href: runLink(id, [name]), "aria-current": name === tab ? "page" : null }, capital(name)))),
    run.deleted && tab !== "ledger"
      ? empty("This run's text was deleted. Its ledger is kept.")
      : h(tab === "items" && index ? Item : TABS[tab], { key: index, context, index: Number(index) }),
  ];
}

const related = (words, id) => id && [` · ${words} `, h("a", { href: runLink(id) }, id)];

const heading = (run) =>
  h(
    "div",
    { class: "title" },
    h("h1", {}, run.flow, " ", badgesOf(run)),
    h("p", { class: "muted" }, h("code", {}, run.id), " · ", when(run.created_at), related("forked from", run.forked_from), related("started by", run.parent), tags(run)),
    few(Object.entries(run.forks).toReversed(), MOST_FORKS, "forks", (some) =>
      some.map(([id, verdict]) => h("p", { class: "muted forks" }, "Forked as ", h("a", { href: runLink(id) }, id), " ", badge(verdict === "done" ? "finished" : (verdict ?? "running"))))),
  );

function facts(run) {
  const { cost } = run;
  const unsure = cost.unconfirmed_calls > 0;
  const { usd, calls, tokens, time } = run.budget ?? {};
  const limits = [usd && dollars(usd), calls && counted(calls, "call"), tokens && counted(tokens, "token"), time && span(time)].filter(Boolean);
  const notes = [
    limits.length > 0 && `of a budget of ${limits.join(" and ")}`,
    unsure && cost.unconfirmed_usd && `and up to ${dollars(cost.unconfirmed_usd)} unconfirmed`,
    Number(cost.reused_usd) > 0 && `${dollars(cost.reused_usd)} not paid again`,
    Number(cost.saved_usd) > 0 && `discounts saved ${dollars(cost.saved_usd)}`,
    cost.unpriced_calls > 0 && `${counted(cost.unpriced_calls, "call")} with no price`,
    cost.reported && `apart from that, the agent reports ${cost.reported.usd === null ? "" : `${dollars(cost.reported.usd)} for `}${counted(cost.reported.input_tokens + cost.reported.output_tokens, "token")}`,
    run.ended_at && openBatches(run).length > 0 && "not final, as a batch is still open",
    cost.may_be_incomplete && "your own code may have made calls that are not here",
  ];
  return [
    ["Spend", spend(cost), notes.filter(Boolean).join("; ")],
    ["Turns", number(run.turns), `${counted(cost.calls, "request")}${unsure ? `, ${number(cost.unconfirmed_calls)} unconfirmed` : ""}`],
    ["Tokens", number(cost.input_tokens + cost.output_tokens), `${number(cost.input_tokens)} in, ${number(cost.output_tokens)} out`],
    [run.ended_at ? "Took" : "So far", span((new Date(run.ended_at ?? Date.now()) - new Date(run.created_at)) / 1000)],
  ];
}

function Flow({ context: { path, flow, stamp } }) {
  const whole = useLoaded(path, stamp, () => get(path));
  const written = useLoaded([path, Boolean(flow)], null, async () => flow && (await post("v1/flows/convert", JSON.stringify(flow))).yaml);
  const given = whole.data && { ...(whole.data.input === null ? {} : { input: whole.data.input }), ...whole.data.variables };
  return [
    trouble(whole.error ?? written.error),
    given && card("Input and variables", Object.keys(given).length ? shown(given) : h("p", { class: "muted" }, "It has none.")),
    written.data && card("The flow, as submitted", code(written.data, 20000)),
  ];
}
