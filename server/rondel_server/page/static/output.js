// What a command printed, and errors that quote it. The end is what matters, so that is what is shown.

import { h, useState } from "./dom.js";
import { counted, prose } from "./words.js";

const MOST_LINES = 30;
const MOST_CHARACTERS = 6000;
// eslint-disable-next-line no-control-regex -- These are what it has to find.
const TERMINAL_SEQUENCE = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|\([0-B])/g;

/** As a terminal would leave it: with no colour codes, and with only the last state of a line that was redrawn. */
export const readableLines = (text) =>
  text.replace(TERMINAL_SEQUENCE, "").trimEnd().split("\n").map((line) => line.split("\r").findLast(Boolean) ?? "");

function Log({ text }) {
  const [isWhole, setWhole] = useState(false);
  const lines = readableLines(text);
  const whole = lines.join("\n");
  const end = isWhole ? whole : lines.slice(-MOST_LINES).join("\n").slice(-MOST_CHARACTERS);
  const more = h("button", { type: "button", class: "quiet more", onclick: () => setWhole(true) }, `This is the end. Show all ${counted(lines.length, "line")}`);
  return h("div", { class: "text code block log" }, end.length < whole.length && more, end);
}

export const log = (text) => h(Log, { text });

/** Rondel's own sentence comes first. What follows is a traceback, or the streams of a command. */
export function errorText(error) {
  if (!error) return null;
  const [headline, ...rest] = readableLines(error);
  const [first, ...others] = rest.join("\n").split(/^On standard output:\n/m);
  return [h("div", { class: "text" }, prose(headline)), first && log(first), others.map((each) => [h("h3", {}, "Standard output"), log(each)])];
}
