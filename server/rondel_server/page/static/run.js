// One run: what holds on every tab, and the tabs.

import { actionBar, approvalCards } from "./actions.js";
import { follow, get, post, runPath } from "./api.js";
import { conversationTab } from "./conversation.js";
import { empty, fill, h, show } from "./dom.js";
import { keepFresh } from "./live.js";
import { overviewTab } from "./overview.js";
import { itemsTab, ledgerTab } from "./records.js";
import { Speech } from "./speech.js";
import { asText, badge, body, capital, counted, dollars, number, prose, runLink, span, spend, stateOf, tags, when } from "./words.js";

// The run's own sentences name a command, where the page has a button.
const WAITS = { approval: "It waits for your answer.", unpause: "It is paused." };
const TABS = { overview: overviewTab, conversation: conversationTab, items: itemsTab, ledger: ledgerTab, flow: flowTab };

export function runView(signal, id) {
  const [title, why, figures, nav, panel] = [
    h("div", { class: "title" }),
    h("p", { class: "why", role: "status" }),
    h("dl", { class: "figures" }),
    h("nav", { class: "tabs", "aria-label": "This run" }),
    h("div", {}),
  ];
  let written = null;
  let following = false;
  let tab = null;
  const context = {
    id,
    path: runPath(id),
    signal,
    speech: new Speech(),
    refresh: () => refresh(),
    flow: async () => (written ??= await get(`${runPath(id)}/flow`)),
  };
  const actions = actionBar(context);
  const approvals = approvalCards(context);

  function hear(event) {
    context.speech.hear(event);
    if (event.type !== "text" && !document.hidden) refresh();
  }

  // Browsers allow a host six connections, so a tab that nobody sees gives up its stream.
  let listening = new AbortController();
  const hangUp = () => listening.abort();
  document.addEventListener("visibilitychange", () => document.hidden && hangUp(), { signal });
  signal.addEventListener("abort", hangUp);

  const refresh = keepFresh(signal, 2000, async () => {
    const over = context.speech.finished();
    const run = await get(context.path);
    if (signal.aborted) return;
    if (!run.ended_at && !following && !document.hidden) {
      following = true;
      listening = new AbortController();
      context.speech.clear();
      follow(id, listening.signal, hear).then(() => (following = false));
    }
    document.title = `${run.flow} ${id} · Rondel`;
    show(title, [stateOf(run)], () => heading(run));
    const sentence = WAITS[run.waiting_for] ?? run.explanation;
    const steers = run.steers.filter((each) => each.state !== "sent").map((each) => ` The steer “${each.text.slice(0, 80)}” ${each.state === "waiting" ? "is waiting for the next turn" : "was not used"}.`);
    show(why, [sentence, steers], () => [prose(sentence), steers]);
    show(figures, [run.cost, run.turns, elapsed(run)], () => facts(run));
    const names = Object.keys(TABS).filter((name) => name !== "items" || run.items);
    const link = (name) => h("a", { href: runLink(id, name), "data-key": name, "aria-current": name === tab.name && "page" }, capital(name));
    show(nav, [names, tab.name], () => names.map(link));
    actions.update(run);
    approvals.update(run);
    const textless = run.deleted && tab.name !== "ledger";
    show(panel, [tab.name, textless], () => (textless ? empty("This run's text was deleted. Its ledger is kept.") : tab.element));
    if (!textless) await tab.update(run);
    run.ended_at ? context.speech.clear() : context.speech.drop(over);
  });

  return {
    element: h("div", {}, h("div", { class: "heading" }, title, actions.element), why, actions.refusal, approvals.element, figures, nav, panel),
    go(wanted) {
      const name = Object.hasOwn(TABS, wanted ?? "") ? wanted : "overview";
      if (tab?.name !== name) tab = { name, ...TABS[name](context) };
      refresh();
    },
  };
}

const elapsed = (run) => span((new Date(run.ended_at ?? Date.now()) - new Date(run.created_at)) / 1000);

const heading = (run) => [
  h("h1", {}, run.flow, " ", badge(stateOf(run))),
  h(
    "p",
    { class: "muted" },
    h("code", {}, run.id), " · ", when(run.created_at),
    run.forked_from && [" · forked from ", h("a", { href: runLink(run.forked_from) }, run.forked_from)],
    tags(run),
  ),
];

function facts(run) {
  const { cost } = run;
  const fact = (name, value, note) => h("div", {}, h("dt", {}, name), h("dd", {}, value, note && h("small", {}, note)));
  const unsure = cost.unconfirmed_calls > 0;
  return [
    fact("Spend", spend(cost), unsure && cost.unconfirmed_usd && `and up to ${dollars(cost.unconfirmed_usd)} unconfirmed`),
    fact("Turns", number(run.turns), `${counted(cost.calls, "request")}${unsure ? `, ${number(cost.unconfirmed_calls)} unconfirmed` : ""}`),
    fact("Tokens", number(cost.input_tokens + cost.output_tokens), `${number(cost.input_tokens)} in, ${number(cost.output_tokens)} out`),
    fact(run.ended_at ? "Took" : "So far", elapsed(run)),
  ];
}

function flowTab(context) {
  const [flow, variables] = [h("div", { class: "code" }), h("div", { class: "code" })];
  return {
    element: [h("section", { class: "card" }, h("h2", {}, "Input and variables"), variables), h("section", { class: "card" }, h("h2", {}, "The flow, as submitted"), flow)],
    async update(run) {
      const values = { ...(run.input !== null && { input: run.input }), ...run.variables };
      show(variables, values, () => body(asText(values)));
      if (!flow.hasChildNodes()) fill(flow, body((await post("v1/flows/convert", JSON.stringify(await context.flow()))).yaml));
    },
  };
}
