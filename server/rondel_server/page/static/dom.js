// The page's building blocks. Preact changes only what differs, so an update leaves focus, scroll and typed text alone.
// Strings only ever become text nodes.

import { h } from "./preact.js";
import { useState } from "./preact-hooks.js";

export { Fragment, h, render } from "./preact.js";
export { useEffect, useLayoutEffect, useRef, useState } from "./preact-hooks.js";

export const field = (label, control, hint) =>
  h("label", { class: "field" }, h("span", {}, label), control, hint && h("small", {}, hint));

export const check = (label, checked, set) =>
  h("label", { class: "check" }, h("input", { type: "checkbox", checked, onchange: ({ target }) => set(target.checked) }), label);

export const select = (attributes, options) => h("select", attributes, options.map(([value, label]) => h("option", { key: value, value }, label)));

export const card = (title, ...content) => h("section", { class: "card" }, h("h2", {}, title), content);

export const refusal = (words) => h("p", { class: "refusal", role: "alert" }, words);

export const empty = (...words) => h("p", { class: "empty" }, words);

/** `columns` are pairs of a heading and a class, and `rows` of a key and cells. On a phone each row becomes a card. */
export function table(columns, rows) {
  const cell = (content, at) => h("td", { class: content === "–" ? "figure blank" : columns[at][1], "data-label": columns[at][0] }, content);
  return h(
    "div",
    { class: "card flush" },
    h("table", {},
      h("thead", {}, h("tr", {}, columns.map(([name, kind]) => h("th", { scope: "col", class: kind }, name)))),
      h("tbody", {}, rows.map(([key, cells]) => h("tr", { key }, cells.map(cell))))),
  );
}

/** `links` are pairs of a label and an address, or false. */
export const pages = (...links) =>
  h("nav", { class: "row pages", "aria-label": "Pages" }, links.filter(Boolean).map(([label, href]) => h("a", { key: label, class: "button", href }, label)));

export const figures = (facts) =>
  h("dl", { class: "figures" }, facts.map(([name, value, note]) => h("div", {}, h("dt", {}, name), h("dd", {}, value, note && h("small", {}, note)))));

function Few({ all, most, draw, noun }) {
  const [isWhole, setWhole] = useState(false);
  if (isWhole || all.length <= most) return draw(all);
  const words = `${most} of ${all.length.toLocaleString("en")} ${noun} are shown. Show all`;
  return [draw(all.slice(0, most)), h("button", { type: "button", class: "quiet more", onclick: () => setWhole(true) }, words)];
}

/** The only way in which a list is cut: it says so, and offers the rest. */
export const few = (all, most, noun, draw) => h(Few, { all, most, noun, draw });
