// Elements are built from data, and strings only ever become text nodes.

const SVG = "http://www.w3.org/2000/svg";
const present = (child) => child !== null && child !== undefined && child !== false && child !== "";

function dress(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity).filter(present)) element.append(child);
  return element;
}

export const h = (tag, attributes, ...children) => dress(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) => dress(document.createElementNS(SVG, tag), attributes, children);

/** Replace an element's content. Focus stays on the element with the same `data-key`. */
export function fill(element, ...children) {
  const key = element.contains(document.activeElement) && document.activeElement.dataset.key;
  element.replaceChildren();
  dress(element, {}, children);
  if (key) element.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

const shown = new WeakMap();

/** As `fill`, but only if `state` has changed, so a live page does not undo a selection or a half-typed word. */
export function show(element, state, build) {
  const stamp = JSON.stringify(state);
  if (shown.get(element) === stamp) return;
  shown.set(element, stamp);
  fill(element, build());
}

export const field = (label, control, hint) =>
  h("label", { class: "field" }, h("span", {}, label), control, hint && h("small", {}, hint));

export const select = (attributes, options, chosen) =>
  h("select", attributes, options.map(([value, label]) => h("option", { value, selected: value === chosen }, label)));

/** `columns` are pairs of a heading and a class. On a phone each row becomes a card, labelled by the headings. */
export const table = (columns, rows) =>
  h(
    "table",
    {},
    h("thead", {}, h("tr", {}, columns.map(([name, kind]) => h("th", { scope: "col", class: kind }, name)))),
    h("tbody", {}, rows.map((cells) =>
      h("tr", {}, cells.map((cell, at) => h("td", { class: cell === "–" ? "figure blank" : columns[at][1], "data-label": columns[at][0] }, cell))))),
  );

export const empty = (...words) => h("p", { class: "empty" }, words);
