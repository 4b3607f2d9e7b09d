// A flow's text, with the lines of its errors marked.

import { h, useRef } from "./dom.js";
import { counted, prose } from "./words.js";

export function Editor({ text, found, edit }) {
  const [area, gutter] = [useRef(), useRef()];
  const toned = (list, tone) => (list ?? []).map((each) => ({ ...each, tone }));
  const problems = [...toned(found?.errors, "bad"), ...toned(found?.warnings, "warn")];
  const tones = new Map(problems.toReversed().map((each) => [each.line, each.tone]));
  const lines = text.split("\n");

  function goTo(line) {
    const start = lines.slice(0, line - 1).reduce((length, each) => length + each.length + 1, 0);
    area.current.focus();
    area.current.setSelectionRange(start, start + (lines[line - 1]?.length ?? 0));
    area.current.scrollTop = gutter.current.children[line - 1]?.offsetTop - gutter.current.offsetTop - area.current.clientHeight / 2;
  }
  const finding = ({ line, tone, message }) =>
    h("li", { class: tone },
      line && h("button", { type: "button", class: "quiet", onclick: () => goTo(line) }, `Line ${line}`),
      h("span", {}, tone === "warn" && "Warning: ", prose(message)));
  const most = found?.max_calls ? ` It makes at most ${counted(found.max_calls, "call")}, not counting retries.` : "";
  return [
    h("div", { class: "editor" },
      h("div", { ref: gutter, class: "gutter", "aria-hidden": "true" }, lines.map((_, at) => h("div", { class: tones.get(at + 1) }, at + 1))),
      h("textarea", {
        ref: area, id: "flow", value: text, wrap: "off", spellcheck: false, autocapitalize: "off", required: true,
        "aria-describedby": "findings", "aria-invalid": found?.errors?.length > 0,
        oninput: ({ target }) => edit(target.value),
        onscroll: ({ target }) => (gutter.current.scrollTop = target.scrollTop),
      })),
    h("div", { id: "findings", role: "status" },
      h("ul", { class: "findings" }, found?.valid && h("li", { class: "good" }, `The flow is valid.${most}`), problems.map(finding))),
  ];
}
