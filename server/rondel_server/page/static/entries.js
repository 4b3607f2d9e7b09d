// How each kind of entry in a timeline looks.

import { runLink } from "./address.js";
import { get, getFile, save } from "./api.js";
import { h, useEffect, useState } from "./dom.js";
import { trouble, useAction, useLoaded } from "./live.js";
import { errorText, log } from "./output.js";
import { body, code, exitStatus, parsed, printed, shown } from "./values.js";
import { badge, capital, clock, counted, dollars, prose, rounded, span, when } from "./words.js";

const COLOURS = 6;
const TURN_NOTES = {
  truncated: "cut off at its token limit", unreadable: "could not be read, so it was asked again", filtered: "filtered by the provider",
  refusal: "the model refused", unread: "could not be read", bad_summary: "was no summary", overflow: "too long for the model",
  reported: "as the agent reported it",
};
const RUN_EVENTS = { run_started: "Started", run_resumed: "Resumed", run_paused: "Paused", run_unpaused: "Unpaused",
  batch_submitted: "Sent a batch", batch_ended: "A batch ended", run_hurried: "Hurried" };
// The tools of Rondel, Claude Code and Codex whose result is what a command printed.
const RUN_COMMANDS = ["run_command", "Bash", "command_execution"];
const ENDINGS = { failed: "Failed", cancelled: "Cancelled", budget: "Ended, out of budget", rejected: "Ended, rejected" };

const voices = new Map();
const voiceOf = (name) => voices.get(name) ?? voices.set(name, voices.size % COLOURS).get(name);

export const answerInWords = ({ approved, timed_out, by }) =>
  timed_out ? "Not answered in time, so rejected" : `${approved ? "Approved" : "Rejected"}${by ? ` by ${by}` : ""}`;

const reusedNote = (data) => data.reused && "reused, not run again";

/** Each gives a title, and may give facts for the header, a class and content. One with no content is a thin line. */
const KINDS = {
  turn: (each, context) => reply(each, context, each.turn.speaker ?? each.turn.step),
  compaction: (each, context) => ({ ...reply(each, context, "Compaction: earlier messages were summarised"), look: "steer" }),
  steer: ({ turn }) => ({ title: "Steer", look: "steer", content: body(turn.text) }),
  command: ({ step, data }) => ({
    title: [step, " ", exitStatus(data.exit_code)],
    facts: [reusedNote(data)],
    look: data.exit_code ? "bad" : "",
    content: [code(`$ ${data.command}`), printed(data)],
  }),
  function: ({ step, data }) => ({ title: step, facts: [data.function && `function ${data.function}`, reusedNote(data)], content: shown(data.value) }),
  program: ({ step, data }) => ({
    title: [step, data.exit_code === null ? " ended" : ` exited with status ${data.exit_code}`],
    look: data.exit_code ? "bad" : "",
    content: [`${counted(data.calls, "call")}, ${data.replayed_calls} of them replayed. `, data.difference && prose(data.difference), data.output && log(data.output)],
  }),
  approval: ({ data }) => ({ title: "Approval asked for", look: "warn", content: body(data.text) }),
  answer: ({ data }) => ({
    title: answerInWords(data),
    look: data.approved ? "good" : "bad",
    content: (data.comment || data.text) && [data.comment && body(data.comment), data.text && [h("h3", {}, "The text, as answered"), body(data.text)]],
  }),
  wait: ({ data }) => ({
    title: `Attempt ${data.attempt} failed`,
    facts: [data.retry_in > 0 && `next attempt after ${data.retry_in < 10 ? `${data.retry_in.toFixed(1)} s` : span(data.retry_in)}`],
    look: "warn",
    content: errorText(data.reason),
  }),
  sleep: ({ data }) => ({ title: `Sleeps for ${span(data.seconds)}`, content: ["Until ", when(new Date(data.ends_at * 1000).toISOString())] }),
  failure: ({ step, data }) => ({ title: `${step} failed, and the run went on`, look: "bad", content: errorText(data.error) }),
  budget: ({ data }) => ({ title: "A budget ran out", look: "warn", content: errorText(data.reason) }),
  warning: ({ data }) => ({ title: "Warning", look: "warn", content: errorText(data.message ?? data.difference) }),
  iteration: ({ path, data }) => ({
    title: `${path}[${data.iteration}] ${data.error ? "failed" : "ended"}${data.score === null ? "" : ` with a score of ${rounded(data.score)}`}`,
    under: `${path}[${data.iteration}]`,
    look: data.error ? "bad" : "",
    content: (data.error || data.checks.length > 0) && [
      errorText(data.error),
      data.checks.map((each) => [h("h3", {}, each.passed ? "A check passed" : "A check did not pass"), each.feedback !== null && shown(each.feedback)]),
    ],
  }),
  try: ({ data }) => ({
    title: `Try ${data.iteration}.${data.candidate} ${data.kept ? "was kept" : "was not kept"}`,
    facts: [data.score !== null && `score ${rounded(data.score)}`],
    look: data.suspect ? "bad" : data.kept ? "good" : "",
    content: errorText(data.suspect ? `Suspect. ${data.suspect}` : data.reason),
  }),
  run: ({ data }) => ({ title: RUN_EVENTS[data.event] ?? ENDINGS[data.stop_reason] ?? "Ended", facts: [data.code, data.requests && counted(data.requests, "request"), data.state], look: data.error ? "bad" : "", content: errorText(data.error) }),
};

export function entry(context, each) {
  const { title, facts = [], look = "", content, under = each.path } = KINDS[each.kind](each, context);
  const place = under && h("a", { href: runLink(context.id, ["timeline"], { under }), title: "Show only this" }, under);
  const details = [place, ...facts, clock(each.at)].filter(Boolean).flatMap((fact, at) => (at ? [" · ", fact] : [fact]));
  return h(
    "article",
    { key: each.seq, class: `${content ? "turn" : "mark"} ${look}`, "data-kind": each.kind },
    h("header", {}, h("strong", {}, title), h("span", { class: "muted" }, details)),
    content,
  );
}

function reply({ turn, data }, context, speaker) {
  const price = turn.reused ? "reused, not billed" : turn.note !== "reported" && dollars(turn.usd);
  const vote = data.votes.at(-1);
  return {
    title: vote ? [speaker, " ", badge(vote.passed ? "passed" : "not_passed")] : speaker,
    look: `voice-${turn.party === null ? voiceOf(speaker) : turn.party % COLOURS}`,
    facts: [`#${turn.n}`, turn.model, price, data.replayed && "replayed since, not billed again", TURN_NOTES[turn.note]],
    content: [
      data.attachments.length > 0 && h("div", { class: "row" }, data.attachments.map((file, at) => h(Attachment, { file, path: `${context.path}/turns/${turn.n}/attachments/${at + 1}` }))),
      turn.reasoning && h("details", {}, h("summary", {}, "Reasoning"), body(turn.reasoning)),
      turn.text && shown(parsed(turn.text)),
      data.votes.length > 1 && tally(data.votes),
      turn.tool_calls.map((call, at) => toolCall(call, turn.tool_results[at], turn.tool_failures[at], context.run)),
      turn.note !== "reported" && h(Prompt, { path: context.path, n: turn.n }),
    ],
  };
}

function tally(votes) {
  const inFavour = votes.filter((each) => each.passed).length;
  return h("p", { class: "votes" }, `With this, vote ${votes.length}: ${inFavour} for, ${votes.length - inFavour} against.`);
}

function toolCall({ name, arguments: given }, result, hasFailed, run) {
  const missing = run.ended_at ? "No result is on record" : "No result yet";
  return h(
    "div",
    { class: `tool ${hasFailed ? "bad" : ""}` },
    h("h3", {}, "Calls ", h("code", {}, name)),
    shown(parsed(given), code),
    h("h3", {}, result === null ? missing : hasFailed ? "It failed" : "Result"),
    result && (RUN_COMMANDS.includes(name) ? log(result) : code(result)),
  );
}

function Attachment({ file, path }) {
  const [[source, setSource], [acting, refused]] = [useState(null), useAction()];
  useEffect(() => {
    if (!file.media_type.startsWith("image/")) return;
    const address = getFile(path).then(URL.createObjectURL);
    address.then(setSource, () => {});
    return () => address.then(URL.revokeObjectURL, () => {});
  }, [path]);
  const onclick = acting(async () => save(await getFile(path), file.name));
  return [h("button", { class: "attachment choice", title: "Download", onclick }, source && h("img", { src: source, alt: "" }), file.name || file.media_type), refused];
}

function Prompt({ path, n }) {
  const [isOpen, setOpen] = useState(false);
  return h("details", { ontoggle: ({ target }) => setOpen(target.open) }, h("summary", {}, "Exact prompt"), isOpen && h(Messages, { path, n }));
}

function Messages({ path, n }) {
  const { data, error } = useLoaded(n, null, () => get(`${path}/transcript`, { after: n - 1, limit: 1, prompts: true }));
  const message = (each) => [
    h("h3", {}, capital(each.role)),
    each.attached && h("p", { class: "muted" }, `Attached: ${each.attached.join(", ")}`),
    each.content && shown(each.content),
    each.tool_calls?.map((call) => code(`${call.function.name}(${call.function.arguments})`)),
  ];
  return h("div", { class: "prompt" }, trouble(error), data?.[0].prompt?.map(message));
}
