// Runs, money and time, in words.

import { h } from "./dom.js";

export const UNITS = { repeat: "iteration", optimize: "iteration", talk: "round", for_each: "item" };
const STATES = {
  running: ["Running", "busy"], passed: ["Passed", "good"], finished: ["Finished", "good"], stopped: ["Stopped", "good"],
  max_iterations: ["Reached its cap", "warn"], stalled: ["Stalled", "warn"], budget: ["Out of budget", "warn"],
  rejected: ["Rejected", "warn"], cancelled: ["Cancelled", "plain"], failed: ["Failed", "bad"],
  worker: ["No worker", "warn"], approval: ["Needs approval", "warn"], unpause: ["Paused", "warn"], retry: ["Retrying", "warn"],
  sleep: ["Sleeping", "plain"], batch: ["In a batch", "plain"],
  answered: ["Answered", "good"], in_flight: ["In flight", "busy"], refused: ["Refused", "bad"],
  unconfirmed: ["Unconfirmed", "warn"], not_started: ["Not started", "plain"], partly: ["Not all passed", "warn"],
  interrupted: ["Interrupted", "warn"], kept: ["Kept", "good"], discarded: ["Not kept", "plain"],
  key: ["Stopped by a key", "bad"], stuck: ["Stuck", "warn"], done: ["Done", "good"], not_passed: ["Did not pass", "warn"],
  child: ["A part failed", "bad"], warned: ["With warnings", "warn"],
  improved: ["Improved", "good"], not_shown: ["No gain shown", "plain"], suspect: ["Suspect", "bad"],
};

export function badge(state) {
  const [label, tone] = STATES[state] ?? [state, "plain"];
  return h("span", { class: `badge ${tone}` }, label);
}

/** Of a run or an item. The verdict decides whether it went well, and the stop reason only adds how it did not. */
export function stateOf({ verdict, stop_reason, waiting_for }) {
  if (verdict === "not_passed") return STATES[stop_reason][1] === "good" ? "partly" : stop_reason;
  if (verdict === "passed" && stop_reason === "finished") return verdict;
  return waiting_for ?? stop_reason ?? "running";
}

/** A run can end well with no gain shown, or with a warning, so those have badges beside its own. */
export function badgesOf(run) {
  const isSuccess = ["passed", "done"].includes(run.verdict);
  const others = run.ended_at ? [...run.loops.map((loop) => loop.gain), isSuccess && run.warnings.length > 0 && "warned"] : [];
  return [badge(stateOf(run)), [...new Set(others)].filter(Boolean).map((state) => [" ", badge(state)])];
}

/** The items that have ended, or the iterations that have begun. */
export const progressOf = (loop) => (loop.items ? loop.items.passed + loop.items.failed : loop.iterations);

export const number = (value) => value?.toLocaleString("en") ?? "–";
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const capital = (word) => word[0].toUpperCase() + word.slice(1);
export const excerpt = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
export const rounded = (score) => (score === null ? "–" : score.toLocaleString("en", { maximumSignificantDigits: Math.abs(score) < 1e6 ? 6 : 21 }));

/** Rounded for reading. The ledger shows each amount in full. */
export function dollars(usd) {
  if (usd === null) return "unknown";
  const digits = usd >= 1 || Number(usd) === 0 ? { minimumFractionDigits: 2, maximumFractionDigits: 2 } : { maximumSignificantDigits: 3 };
  return `$${Number(usd).toLocaleString("en", digits)}`;
}

export const spend = (cost) => (cost.usd === null && Number(cost.priced_usd) ? `over ${dollars(cost.priced_usd)}` : dollars(cost.usd));

export function span(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min`;
  return whole < 86400 ? `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min` : `${counted(Math.floor(whole / 86400), "day")} ${Math.floor((whole % 86400) / 3600)} h`;
}

const SHORT = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });
const CLOCK = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit" });
export const when = (moment) => h("time", { datetime: moment, title: moment }, SHORT.format(new Date(moment)));
export const clock = (moment) => h("time", { datetime: moment, title: moment }, CLOCK.format(new Date(moment)));

export const deadline = (time) => h("time", { datetime: time }, `${SHORT.format(new Date(time))}, in ${span((new Date(time) - Date.now()) / 1000)}`);

/** Rondel's own sentences put names between backticks. */
export const prose = (text) => text.split(/`([^`]*)`/).map((part, at) => (at % 2 ? h("code", {}, part) : part));

export const tags = (run) => Object.entries(run.tags).map(([name, value]) => h("span", { class: "tag" }, `${name}=${value}`));
