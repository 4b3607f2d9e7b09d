// A form over the page.

import { h, useLayoutEffect, useRef } from "./dom.js";
import { useAction } from "./live.js";

/** The controls that have been filled in, with numbers as numbers. */
export const valuesOf = (controls) =>
  Object.fromEntries([...controls].filter((each) => each.name && each.value !== "").map((each) => [each.name, each.type === "number" ? each.valueAsNumber : each.value]));

export function Dialog({ title, confirm, act, onclose, oninput, children }) {
  const [dialog, [acting, refused]] = [useRef(), useAction()];
  useLayoutEffect(() => dialog.current.showModal(), []);
  const close = () => dialog.current?.close();
  const onsubmit = acting(({ target }) => act(valuesOf(target.elements)).then(close));
  const buttons = h("div", { class: "row end" }, h("button", { type: "button", onclick: close }, "Back"), h("button", { class: "primary" }, confirm));
  return h("dialog", { ref: dialog, "aria-label": title, onclose }, h("form", { onsubmit, oninput }, h("h2", {}, title), children, refused, buttons));
}
