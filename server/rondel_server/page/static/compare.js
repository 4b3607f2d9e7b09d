// Two batches, item by item.

import { changed, runLink } from "./address.js";
import { get, runPath } from "./api.js";
import { empty, few, field, h, refusal, table } from "./dom.js";
import { batchPicker } from "./items.js";
import { inOwnWords, stampOf, useLoaded } from "./live.js";
import { brief } from "./values.js";
import { badge, counted, dollars, number, prose, rounded, spend, stateOf } from "./words.js";

const MOST_LISTED = 50;

export function Compare({ context }) {
  const { id, path, run, values: { to, key, loop } } = context;
  const others = useLoaded(id, null, () => get("v1/runs", { flow: run.flow, limit: 30 })).data?.filter((each) => each.items && each.id !== id);
  const other = useLoaded(to, context.ticks, async () => to && stampOf(await get(runPath(to), { brief: true })));
  const { data, error } = useLoaded([to, key, loop], [context.stamp, other.data], () => to && get(`${path}/compare`, { to, key, loop }));

  function onsubmit(event) {
    event.preventDefault();
    location.hash = changed(Object.fromEntries([...new FormData(event.target)].map(([name, value]) => [name, value.trim()])));
  }
  return [
    h("form", { key: `${to} ${key}`, class: "row filters", onsubmit },
      batchPicker(context),
      field("The other run", h("input", { name: "to", defaultValue: to, list: "others", required: true, placeholder: "Its id" })),
      h("datalist", { id: "others" }, others?.map((each) => h("option", { value: each.id }))),
      field("Match items by", h("input", { name: "key", defaultValue: key, placeholder: "Their content" })),
      h("button", { class: "primary choice" }, "Compare")),
    error && refusal(inOwnWords(error, document.querySelector("main form"))),
    data && !error ? verdict(data, context.values) : !to && empty("Name another run of this batch, to see whether it did better than this one."),
  ];
}

function measure(name, found, write) {
  const signed = (change) => `${change < 0 ? "−" : "+"}${write(Math.abs(change))}`;
  return [name, [name, write(found.first), write(found.second), signed(found.second - found.first), found.interval?.map(signed).join(" to ") ?? "–"]];
}

function verdict(found, values) {
  const [first, second] = found.runs;
  const rows = [
    measure("Pass rate", found.pass_rate, (share) => `${(share * 100).toFixed(1)}%`),
    found.score && measure(`Mean score${found.lower_is_better ? " (lower is better)" : ""}`, found.score, rounded),
    ["Cost", ["Cost", ...found.costs.map(spend), "–", "–"]],
    found.costs.some((cost) => Number(cost.reused_usd)) && ["Reused", ["Not paid again", ...found.costs.map((cost) => dollars(cost.reused_usd)), "–", "–"]],
  ];
  const outcome = (side, item) => [
    h("a", { href: runLink(found.runs[side], ["items", item.index], { loop: found.loops[side] }) }, `Item ${number(item.index)}`), " ", badge(stateOf(item)),
    item.score !== null && ` score ${rounded(item.score)}`,
    brief(item.output),
  ];
  const leftOut = found.runs.flatMap((run, side) => (found.unmatched[side] ? `${number(found.unmatched[side])} of ${run}` : []));
  const columns = [["Item", "wide"], [first, "wide named"], [second, "wide named"]];
  const row = (pair) => [pair.second.index, [brief(pair.second.input), outcome(0, pair.first), outcome(1, pair.second)]];
  return [
    h("p", { class: "why verdict" }, prose(found.explanation)),
    table([["Measure", "wide"], [first, "figure"], [second, "figure"], ["Change", "figure"], ["97.5% interval", "figure"]], rows.filter(Boolean)),
    h("p", {}, `${counted(found.matched, "item")} matched. In ${second}: ${number(found.wins)} better, ${number(found.losses)} worse, ${number(found.ties)} the same.`,
      leftOut.length > 0 && ` Left out, with no finished match: ${leftOut.join(" and ")}.`,
      " ", h("a", { href: runLink(second, ["compare"], { ...values, to: first }) }, "Compare them the other way round")),
    found.losses > 0 && [
      h("h2", {}, `Worse in ${second} than in ${first}, the largest first`),
      few(found.worse, MOST_LISTED, "items", (some) => table(columns, some.map(row))),
    ],
  ];
}
