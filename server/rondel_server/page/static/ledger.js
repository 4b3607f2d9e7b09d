// Every request that a run sent.

import { changed, choose } from "./address.js";
import { getPage } from "./api.js";
import { check, empty, h, pages, table } from "./dom.js";
import { trouble, useLoaded } from "./live.js";
import { badge, clock, number, prose } from "./words.js";

const COLUMNS = [["Step", "wide"], ["State"], ["Attempt", "figure"], ["Model"], ["Tokens in", "figure"], ["Tokens out", "figure"], ["Cost", "figure"], ["Sent", "figure"]];

const tokens = (count, part, kind) => (part ? [number(count), h("small", {}, `${number(part)} ${kind}`)] : number(count));

const cells = (call) => [
  [call.path, call.note && h("small", {}, prose(call.note))],
  badge(call.state),
  call.attempt,
  call.model,
  tokens(call.input_tokens, call.cached_tokens, "cached"),
  tokens(call.output_tokens, call.reasoning_tokens, "reasoning"),
  call.usd === null ? (call.state === "in_flight" ? "–" : "unknown") : `$${call.usd}`,
  clock(call.at),
];

export function Ledger({ context: { path, stamp, values: { after, irregular } } }) {
  const { data, error } = useLoaded([after, irregular], stamp, () => getPage(`${path}/cost`, { after, irregular, limit: 100 }));
  const calls = data?.found.calls;
  return [
    trouble(error),
    check("Only retries, refusals and unconfirmed calls", Boolean(irregular), (wanted) => choose({ irregular: wanted, after: null })),
    calls && (calls.length ? table(COLUMNS, calls.map((call) => [call.id, cells(call)])) : empty("No such request has been sent.")),
    pages(after && ["First", changed({ after: null })], data?.more && ["Next", changed({ after: calls.at(-1).id })]),
    h("p", { class: "muted" }, "Every request has a row, written before it was sent. An unconfirmed one was cut off, and may have been charged."),
  ];
}
