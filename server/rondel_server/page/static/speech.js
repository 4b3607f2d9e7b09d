// What is going on just now: replies as they are written, and commands as they run.

import { follow } from "./api.js";
import { few, h, useEffect, useRef, useState } from "./dom.js";
import { code, printed } from "./values.js";

const MOST_SHOWN = 8;
const ENDS_A_REPLY = ["turn_started", "turn_ended", "text_withdrawn", "attempt_failed"];
const ENDS_A_STEP = ["step_ended", "program_ended", "failure_passed_over", "attempt_failed"];

/** `replies` are those in flight. A program's calls share a path, and are told apart by `call`. */
function hear(replies, { type, path, data }) {
  const key = `${path} ${data.call}`;
  if (ENDS_A_REPLY.includes(type)) replies.delete(key);
  if (type === "turn_started") replies.set(key, { key, path, model: data.model, text: "" });
  if (type === "text" && replies.has(key)) replies.get(key).text += data.text;
  if (type === "run_resumed") replies.clear();
  if (!ENDS_A_STEP.includes(type) || data.call) return;
  for (const reply of replies.values()) if (reply.path === path) replies.delete(reply.key);
}

/** Each has a `path`. A reply has `model` and `text`, and a command has `command`, `stdout` and `stderr`. */
export function useSpeech(id, run, refresh) {
  const replies = useRef(new Map()).current;
  const [, redraw] = useState();
  const [isSeen, setSeen] = useState(!document.hidden);
  const isLive = Boolean(run) && !run.ended_at;

  // Browsers allow a host six connections, so a tab that nobody sees gives up its stream.
  useEffect(() => {
    const note = () => setSeen(!document.hidden);
    document.addEventListener("visibilitychange", note);
    return () => document.removeEventListener("visibilitychange", note);
  }, []);

  useEffect(() => {
    replies.clear();
    if (!isLive || !isSeen) return;
    const listening = new AbortController();
    follow(id, listening.signal, (event) => {
      hear(replies, event);
      redraw({});
      if (event.type !== "text") refresh();
    });
    return () => listening.abort();
  }, [isLive, isSeen]);

  return isLive && run.waiting_for !== "worker" ? [...run.commands, ...replies.values()] : [];
}

const header = (path, doing) => h("header", {}, h("strong", {}, path), h("span", { class: "muted" }, doing));

const cardOf = (each) =>
  each.command === undefined
    ? h("article", { key: each.key, class: "turn writing" }, header(each.path, `${each.model} is writing`), h("div", { class: "text" }, each.text))
    : h("article", { key: each.path, class: "turn running" }, header(each.path, "is running"), code(`$ ${each.command}`), printed(each));

export const writing = (speech) => few(speech, MOST_SHOWN, "things in progress", (some) => some.map(cardOf));
