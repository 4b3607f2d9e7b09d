// Replies as they are written.

import { follow } from "./api.js";
import { h, useEffect, useRef, useState } from "./dom.js";

const MOST_SHOWN = 8;

/** `turns` are those in flight, by path. */
function heard(turns, { type, path, data }) {
  const turn = turns.get(path);
  if (["turn_started", "turn_ended", "text_withdrawn", "attempt_failed", "step_ended"].includes(type)) turns.delete(path);
  if (type === "turn_started" && turns.size < MOST_SHOWN) turns.set(path, { path, model: data.model, text: "" });
  if (type === "text" && turn) turn.text += data.text;
}

export function useSpeech(id, run, refresh) {
  const [turns, [, setCount]] = [useRef(new Map()), useState(0)];
  const [isSeen, setSeen] = useState(!document.hidden);
  const isLive = Boolean(run) && !run.ended_at;

  // Browsers allow a host six connections, so a tab that nobody sees gives up its stream.
  useEffect(() => {
    const note = () => setSeen(!document.hidden);
    document.addEventListener("visibilitychange", note);
    return () => document.removeEventListener("visibilitychange", note);
  }, []);

  useEffect(() => {
    turns.current = new Map();
    if (!isLive || !isSeen) return;
    const listening = new AbortController();
    follow(id, listening.signal, (event) => {
      heard(turns.current, event);
      event.type === "text" ? setCount((count) => count + 1) : refresh();
    });
    return () => listening.abort();
  }, [isLive, isSeen]);

  return isLive && run.waiting_for !== "worker" ? [...turns.current.values()] : [];
}

export const writing = (turns) =>
  turns.map(({ path, model, text }) =>
    h("article", { key: path, class: "turn writing" },
      h("header", {}, h("strong", {}, path), h("span", { class: "muted" }, `${model} is writing`)),
      h("div", { class: "text" }, text)));
