// A model's or a user's text, and the values made of it.

import { h, useState } from "./dom.js";
import { log } from "./output.js";
import { asText, number } from "./words.js";

const LONGEST = 20000;
const MOST_FIELDS = 30;
const LONGEST_PARSED = 100000;

/** A very long one is opened on request, since laying it out would freeze the page. */
function Text({ text, kind, longest }) {
  const [isWhole, setWhole] = useState(false);
  const isCut = text.length > longest && !isWhole;
  const more = h("button", { type: "button", class: "quiet", onclick: () => setWhole(true) }, `Show all ${number(text.length)} characters`);
  return h("div", { class: `text ${kind}` }, isCut ? text.slice(0, longest) : text, isCut && ["… ", more]);
}

export const body = (text, longest = LONGEST) => h(Text, { text, longest, kind: "" });
export const code = (text, longest = 3000) => h(Text, { text, longest, kind: "code block" });

const hasParts = (value) => value !== null && typeof value === "object" && !JSON.isRawJSON?.(value);
const isRecord = (value) => hasParts(value) && !Array.isArray(value);

export const exitStatus = (status) => status !== null && h("span", { class: `badge ${status ? "bad" : "good"}` }, `Exit status ${status}`);

export function printed({ stdout, stderr }) {
  const out = typeof stdout === "string" ? stdout && log(stdout) : stdout !== null && shown(stdout, code);
  return [out, stderr && [h("h3", {}, "Standard error"), log(stderr)]];
}

/** An object is shown field by field, so that the text in it is not escaped. */
export function shown(value, show = body) {
  if (isRecord(value) && /^ok,exit_code,stdout,stderr(,truncated)?$/.test(Object.keys(value).join())) return [exitStatus(value.exit_code), printed(value)];
  const parts = hasParts(value) ? Object.entries(value) : [];
  if (!parts.length || parts.length > MOST_FIELDS) return show(asText(value ?? null));
  if (!isRecord(value)) return h("ol", { class: "parts" }, value.map((part) => h("li", {}, shown(part, show))));
  return h("dl", { class: "fields" }, parts.map(([name, part]) => [h("dt", {}, name), h("dd", {}, shown(part, show))]));
}

/** The object that a text holds, or else the text. So too if parsing would change anything, such as `1.0` or a repeated key. */
export function parsed(text) {
  try {
    const value = text.length < LONGEST_PARSED && JSON.parse(text);
    if (!isRecord(value)) return text;
    const tokens = text.match(/"[^"\\]*(?:\\.[^"\\]*)*"|[^\s"]+/g).map((token) => (token[0] === '"' ? JSON.stringify(JSON.parse(token)) : token));
    return tokens.join("") === JSON.stringify(value) ? value : text;
  } catch {
    return text;
  }
}

/** For a table's cell. */
export function brief(value) {
  const lines = isRecord(value) ? Object.entries(value).map(([name, part]) => `${name}: ${asText(part)}`).join("\n") : value;
  const text = value === null ? "" : asText(lines);
  return text.length <= 160 ? body(text) : h("details", {}, h("summary", {}, `${text.slice(0, 120)}…`), body(text));
}

/** The parts of a flow, at any depth, that have an id. */
export function stepsOf(part) {
  if (!hasParts(part)) return [];
  return [...(typeof part.id === "string" ? [part] : []), ...Object.values(part).flatMap(stepsOf)];
}

/** What a flow says under `key` of the step with this id. Undefined if steps that share the id say different things. */
export function writtenOf(flow, id, kind, key = kind) {
  const found = stepsOf(flow?.steps).filter((step) => step.id === id && kind in step).map((step) => step[key] ?? null);
  return new Set(found.map((each) => JSON.stringify(each))).size === 1 ? found[0] : undefined;
}
