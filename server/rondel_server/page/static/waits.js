// What a run waits for, until when, and what the wait has saved.

import { opener } from "./actions.js";
import { few, figures, h } from "./dom.js";
import { capital, counted, dollars, span, when } from "./words.js";

const MOST_BATCHES = 5;
const OPEN = ["unsent", "sending", "running", "cancelling"];

export const openBatches = (run) => run.batches.filter((batch) => OPEN.includes(batch.state));

const until = (name, time) => time && [name, when(time), `in ${span((new Date(time) - Date.now()) / 1000)}`];

const batchLine = (batch) =>
  h("li", {}, h("strong", {}, capital(batch.state)), ` · ${counted(batch.requests, "request")} at ${batch.provider} · `,
    h("code", {}, batch.id), batch.submitted_at && [" · sent ", when(batch.submitted_at)]);

export function Waits({ context: { run } }) {
  const mayWait = new Date(run.economy_until) > Date.now();
  const times = [
    until("The sleep ends", run.wakes_at),
    until("The next attempt", run.retry_at),
    until("It waits for the batch until", run.batches_until),
    mayWait && until("It is to end by", run.economy_until),
  ].filter(Boolean);
  if (run.ended_at || !times.length) return null;
  const saved = run.economy_until && ["Saved so far", dollars(run.cost.saved_usd), "A batch's saving counts once it has answered"];
  return h(
    "section",
    { class: "card waits" },
    h("div", { class: "heading" }, h("h2", {}, mayWait && !run.waiting_for ? "It may wait, to pay less" : "Waiting"), mayWait && opener("Hurry", "hurry")),
    figures([...times, saved].filter(Boolean)),
    run.batches.length > 0 && few(run.batches.toReversed(), MOST_BATCHES, "batches", (some) => h("ul", { class: "lines" }, some.map(batchLine))),
  );
}
