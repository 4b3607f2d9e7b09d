// A form over the page.

import { choose } from "./address.js";
import { h, useLayoutEffect, useRef } from "./dom.js";
import { useAction } from "./live.js";

/** The controls that have been filled in, with numbers as numbers. */
export const valuesOf = (controls) =>
  Object.fromEntries([...controls].filter((each) => each.name && each.value !== "").map((each) => [each.name, each.type === "number" ? each.valueAsNumber : each.value]));

/** `after` gets what `act` gave, once the dialog has left the address. So Back does not open it again. */
export function Dialog({ title, confirm, act, after, oninput, children }) {
  const dialog = useRef();
  const [acting, refused] = useAction();
  useLayoutEffect(() => dialog.current.showModal(), []);
  function close() {
    dialog.current?.close();
    choose({ do: null, redo: null });
  }
  const onsubmit = acting(async ({ target }) => {
    const result = await act(valuesOf(target.elements));
    close();
    after?.(result);
  });
  const buttons = h("div", { class: "row end" }, h("button", { type: "button", onclick: close }, "Back"), h("button", { class: "primary" }, confirm));
  return h("dialog", { ref: dialog, "aria-label": title, oncancel: close }, h("form", { onsubmit, oninput }, h("h2", {}, title), children, refused, buttons));
}
