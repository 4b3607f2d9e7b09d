// One run: what holds on every tab, and the tabs.

import { Actions } from "./actions.js";
import { runLink } from "./address.js";
import { get, post, runPath } from "./api.js";
import { Approvals } from "./approvals.js";
import { Compare } from "./compare.js";
import { card, empty, figures, h } from "./dom.js";
import { Item, Items } from "./items.js";
import { Ledger } from "./ledger.js";
import { trouble, useLoaded, useTicks, useTitle } from "./live.js";
import { Overview } from "./overview.js";
import { useSpeech } from "./speech.js";
import { Timeline } from "./timeline.js";
import { code, shown } from "./values.js";
import { badge, capital, counted, dollars, number, prose, span, spend, stateOf, tags, when } from "./words.js";

// The run's own sentences name a command, where the page has a button.
const WAITS = { approval: "It waits for your answer.", unpause: "It is paused." };
const TABS = { overview: Overview, timeline: Timeline, items: Items, compare: Compare, ledger: Ledger, flow: Flow };
const OF_BATCHES = ["items", "compare"];

export function Run({ id, rest: [wanted, index], values }) {
  const path = runPath(id);
  const [ticks, refresh] = useTicks(2000);
  const { data: run, error } = useLoaded(id, ticks, () => get(path, { brief: true }));
  const speech = useSpeech(id, run, refresh);
  useTitle(run ? `${run.flow} ${id}` : id);
  if (!run) return error && [trouble(error), empty(h("a", { href: "#/" }, "See all runs"))];

  // Whatever a tab shows can have changed only if this has.
  const stamp = JSON.stringify([run.ended_at ?? ticks, run.cost, run.turns, run.loops, run.status]);
  const context = { id, path, run, values, stamp, speech, refresh };
  const names = Object.keys(TABS).filter((name) => run.items || !OF_BATCHES.includes(name));
  const tab = Object.hasOwn(TABS, wanted ?? "") ? wanted : wanted === "conversation" ? "timeline" : "overview";
  const steers = run.steers.filter((each) => each.state !== "sent");
  return [
    trouble(error),
    h("div", { class: "heading" }, heading(run), h(Actions, { context })),
    h("p", { class: "why", role: "status" },
      prose(WAITS[run.waiting_for] ?? run.explanation),
      steers.map((each) => ` The steer “${each.text.slice(0, 80)}” ${each.state === "waiting" ? "is waiting for the next turn" : "was not used"}.`)),
    h(Approvals, { context }),
    figures(facts(run)),
    h("nav", { class: "tabs", "aria-label": "This run" },
      names.map((name) => h("a", { key: name, href: runLink(id, [name]), "aria-current": name === tab ? "page" : null }, capital(name)))),
    run.deleted && tab !== "ledger"
      ? empty("This run's text was deleted. Its ledger is kept.")
      : h(tab === "items" && index ? Item : TABS[tab], { context, index: Number(index) }),
  ];
}

const related = (words, id) => id && [` · ${words} `, h("a", { href: runLink(id) }, id)];

const heading = (run) =>
  h(
    "div",
    { class: "title" },
    h("h1", {}, run.flow, " ", badge(stateOf(run))),
    h("p", { class: "muted" }, h("code", {}, run.id), " · ", when(run.created_at), related("forked from", run.forked_from), related("started by", run.parent), tags(run)),
  );

function facts(run) {
  const { cost } = run;
  const unsure = cost.unconfirmed_calls > 0;
  const notes = [
    run.budget?.usd && `of a budget of ${dollars(run.budget.usd)}`,
    unsure && cost.unconfirmed_usd && `and up to ${dollars(cost.unconfirmed_usd)} unconfirmed`,
    Number(cost.reused_usd) > 0 && `${dollars(cost.reused_usd)} not paid again`,
    cost.may_be_incomplete && "your own code may have made calls that are not here",
  ];
  return [
    ["Spend", spend(cost), notes.filter(Boolean).join("; ")],
    ["Turns", number(run.turns), `${counted(cost.calls, "request")}${unsure ? `, ${number(cost.unconfirmed_calls)} unconfirmed` : ""}`],
    ["Tokens", number(cost.input_tokens + cost.output_tokens), `${number(cost.input_tokens)} in, ${number(cost.output_tokens)} out`],
    [run.ended_at ? "Took" : "So far", span((new Date(run.ended_at ?? Date.now()) - new Date(run.created_at)) / 1000)],
  ];
}

function Flow({ context: { path, run } }) {
  const whole = useLoaded(path, [run.turns, run.status], () => get(path));
  const written = useLoaded(path, null, async () => (await post("v1/flows/convert", JSON.stringify(await get(`${path}/flow`)))).yaml);
  const given = whole.data && { ...(whole.data.input === null ? {} : { input: whole.data.input }), ...whole.data.variables };
  return [
    trouble(whole.error ?? written.error),
    given && card("Input and variables", Object.keys(given).length ? shown(given) : h("p", { class: "muted" }, "It has none.")),
    written.data && card("The flow, as submitted", code(written.data, 20000)),
  ];
}
