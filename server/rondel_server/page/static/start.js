// The form that starts a run. All that is typed in it outlives a reload, or a look at another view.

import { runLink } from "./address.js";
import { get, parseExactly, post, postOnce } from "./api.js";
import { valuesOf } from "./dialog.js";
import { field, h, select, useEffect, useRef, useState } from "./dom.js";
import { Editor } from "./editor.js";
import { trouble, useAction, useLoaded, useTitle } from "./live.js";
import { asText, counted } from "./words.js";

const LONGEST_SAVED = 2e6;
let kept = JSON.parse(sessionStorage.getItem("form")) ?? { flow: null, replaced: null, variables: {}, options: {} };

function useKept() {
  const [, redraw] = useState();
  return (changes) => {
    kept = { ...kept, ...changes };
    const saved = JSON.stringify(kept);
    if (saved.length < LONGEST_SAVED) sessionStorage.setItem("form", saved);
    redraw(kept);
  };
}

async function checked(text) {
  const found = await post("v1/flows/validate", text);
  return { ...found, flow: found.valid && (await post("v1/flows/convert", text)).flow };
}

export function StartForm() {
  useTitle("New run");
  const [change, [acting, refused], [loading, unloaded]] = [useKept(), useAction(), useAction()];
  const [picker, declared, [refusedFor, setRefusedFor]] = [useRef(), useRef({}), useState({})];
  const example = useLoaded("example", null, () => get("help/example")).data;
  useEffect(() => void (example && kept.flow === null && change({ flow: example })), [example]);

  const text = kept.flow ?? "";
  const { data: found, error } = useLoaded("flow", text, () => text && checked(text));
  if (found?.flow) declared.current = found.flow;
  const { inputs, optional = [], types = {} } = declared.current;
  const defaults = { ...Object.fromEntries(optional.map((name) => [name, ""])), ...inputs };

  const onsubmit = acting(async ({ target }) => {
    try {
      location.hash = runLink((await postOnce("v1/runs", { flow: text, variables: given(defaults, types), ...valuesOf(target.elements) })).id);
      change({ options: { ...kept.options, id: "" } });
    } catch (raised) {
      if (raised.code !== "INVALID_FLOW") throw raised;
      setRefusedFor({ text, errors: raised.problems, warnings: [] });
      throw new Error(`Nothing was started. The flow has ${counted(raised.problems.length, "error")}.`);
    }
  });

  const replace = (flow) => change({ flow, replaced: [flow, example, ""].includes(text) ? kept.replaced : text });
  const open = loading(async ({ target }) => {
    const [file] = target.files;
    target.value = ""; // Or the same file could not be opened again.
    if (file) replace(await post("help/text", file));
  });
  const quiet = (label, onclick) => h("button", { type: "button", class: "quiet", onclick }, label);
  const option = (tag, name, attributes) =>
    h(tag, { name, defaultValue: kept.options[name], oninput: ({ target }) => change({ options: { ...kept.options, [name]: target.value } }), ...attributes });
  const typed = (name) => ({ target }) => change({ variables: { ...kept.variables, [name]: target.value } });
  return h(
    "form",
    { onsubmit },
    trouble(error),
    h("div", { class: "heading" }, h("h1", {}, "New run")),
    h("div", { class: "columns lopsided" },
      h("section", { class: "card" },
        h("div", { class: "heading" }, h("h2", {}, h("label", { for: "flow" }, "Flow")), h("div", { class: "row" },
          h("input", { ref: picker, type: "file", hidden: true, onchange: open }),
          kept.replaced && quiet("Put back my flow", () => change({ flow: kept.replaced, replaced: null })),
          quiet("Open a file", () => picker.current.click()),
          quiet("Use the example", () => example && replace(example)))),
        unloaded,
        h(Editor, { text, found: refusedFor.text === text ? refusedFor : found, edit: (flow) => change({ flow }) })),
      h("section", { class: "card stack" },
        Object.entries(defaults).map(([name, value]) => h(Variable, { key: name, name, value, type: own(types, name), oninput: typed(name) })),
        field("Input", option("textarea", "input", { rows: 3 }), "What the flow reads as input, if it does"),
        h("div", { class: "pair" },
          field("Budget in dollars", option("input", "max_usd", { type: "number", min: 0, step: "any", placeholder: "None" })),
          field("Model", option("input", "model", { placeholder: "The flow's own" }))),
        field("Run id", option("input", "id", { placeholder: "Made up" })),
        refused,
        h("button", { class: "primary" }, "Start"))),
  );
}

const own = (record, name) => (Object.hasOwn(record, name) ? record[name] : null);
const choicesOf = (type) => (typeof type === "string" && /^bool(ean)?\??$/.test(type) ? ["true", "false"] : Array.isArray(type) && type.length > 1 && type.map(String));

/** What was typed for an input, unless it is no longer one of its choices. */
function textFor(name, type) {
  const [text, choices] = [own(kept.variables, name) ?? "", choicesOf(type)];
  return !choices || choices.includes(text) ? text : "";
}

function Variable({ name, value, type, oninput }) {
  const [choices, attributes] = [choicesOf(type), { required: value === null, value: textFor(name, type), oninput }];
  const unset = ["", value === null || value === "" ? "" : `${asText(value)} (the default)`];
  const control = choices
    ? select(attributes, [unset, ...choices.map((each) => [each, each])])
    : h("textarea", { ...attributes, rows: 1, placeholder: value === null ? null : asText(value) });
  const kind = type ? !choices && (typeof type === "string" ? type : `JSON: ${JSON.stringify(type)}`) : value !== null && typeof value !== "string" && "JSON, like its default";
  return field(name, control, [value === null && "Required", kind].filter(Boolean).join(" · "));
}

function given(defaults, types) {
  function read([name, text]) {
    try {
      // The server reads text as a declared type, just as it does for the command line.
      return [name, own(types, name) || defaults[name] === null || typeof defaults[name] === "string" ? text : parseExactly(text)];
    } catch {
      throw new Error(`\`${name}\` takes JSON, like its default.`);
    }
  }
  return Object.fromEntries(Object.keys(defaults).map((name) => [name, textFor(name, own(types, name))]).filter(([, text]) => text).map(read));
}
