// A model's or a user's text, and the values made of it.

import { h, useState } from "./dom.js";
import { asText, number } from "./words.js";

const LONGEST = 20000;
const MOST_FIELDS = 30;

/** A very long one is opened on request, since laying it out would freeze the page. */
function Text({ text, kind, longest }) {
  const [isWhole, setWhole] = useState(false);
  const isCut = text.length > longest && !isWhole;
  const more = h("button", { type: "button", class: "quiet", onclick: () => setWhole(true) }, `Show all ${number(text.length)} characters`);
  return h("div", { class: `text ${kind}` }, isCut ? text.slice(0, longest) : text, isCut && ["… ", more]);
}

export const body = (text, longest = LONGEST) => h(Text, { text, longest, kind: "" });
export const code = (text, longest = 3000) => h(Text, { text, longest, kind: "code block" });

const isRecord = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

export const exitStatus = (status) => status !== null && h("span", { class: `badge ${status ? "bad" : "good"}` }, `Exit status ${status}`);
export const printed = ({ stdout, stderr }) => [![null, ""].includes(stdout) && shown(stdout, code), stderr && [h("h3", {}, "Standard error"), code(stderr)]];

/** An object is shown field by field, so that the text in it is not escaped. */
export function shown(value, show = body) {
  if (isRecord(value) && /^ok,exit_code,stdout,stderr(,truncated)?$/.test(Object.keys(value).join())) return [exitStatus(value.exit_code), printed(value)];
  const parts = value !== null && typeof value === "object" ? Object.entries(value) : [];
  if (!parts.length || parts.length > MOST_FIELDS) return show(asText(value ?? null));
  if (!isRecord(value)) return h("ol", { class: "parts" }, value.map((part) => h("li", {}, shown(part, show))));
  return h("dl", { class: "fields" }, parts.map(([name, part]) => [h("dt", {}, name), h("dd", {}, shown(part, show))]));
}

/** The object that a text holds, or else the text. So too where parsing would round a long number. */
export function parsed(text) {
  try {
    const value = JSON.parse(text);
    return isRecord(value) && !/\d{16}/.test(text) ? value : text;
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

/** The first object, at any depth, that `fits`. */
export function findPart(value, fits) {
  if (value === null || typeof value !== "object") return null;
  return fits(value) ? value : Object.values(value).reduce((found, part) => found ?? findPart(part, fits), null);
}
