// The form that starts a run. The flow is checked as it is typed.

import { valuesOf } from "./actions.js";
import { get, post } from "./api.js";
import { field, fill, h, select, show } from "./dom.js";
import { acting, complain } from "./live.js";
import { asText, counted, prose, runLink } from "./words.js";

export function startView(signal) {
  document.title = "New run · Rondel";
  const editor = h("textarea", { id: "flow", wrap: "off", spellcheck: "false", autocapitalize: "off", required: true, "aria-describedby": "findings" });
  const gutter = h("div", { class: "gutter", "aria-hidden": "true" });
  const findings = h("div", { id: "findings", role: "status" });
  const variables = h("div", { class: "stack" });
  const refusal = h("p", { class: "refusal", role: "alert" });
  const options = [
    h("textarea", { name: "input", rows: 3 }),
    h("input", { name: "max_usd", type: "number", min: 0, step: "any", placeholder: "None" }),
    h("input", { name: "model", placeholder: "The flow's own" }),
    h("input", { name: "id", placeholder: "Made up" }),
  ];
  const typed = new Map();
  let defaults = {};
  let types = {};
  let problems = [];
  let timer;

  function drawGutter() {
    const tones = new Map(problems.toReversed().map((each) => [each.line, each.tone]));
    const count = editor.value.split("\n").length;
    show(gutter, [count, [...tones]], () => Array.from({ length: count }, (_, at) => h("div", { class: tones.get(at + 1) }, at + 1)));
    gutter.scrollTop = editor.scrollTop;
  }

  function goTo(line) {
    const lines = editor.value.split("\n");
    const start = lines.slice(0, line - 1).reduce((length, each) => length + each.length + 1, 0);
    editor.focus();
    editor.setSelectionRange(start, start + (lines[line - 1]?.length ?? 0));
    editor.scrollTop = gutter.children[line - 1]?.offsetTop - gutter.offsetTop - editor.clientHeight / 2;
  }

  function report(errors, warnings, verdict) {
    problems = [...errors.map((each) => ({ ...each, tone: "bad" })), ...warnings.map((each) => ({ ...each, tone: "warn" }))];
    const place = ({ line }) => line && h("button", { type: "button", class: "quiet", onclick: () => goTo(line) }, `Line ${line}`);
    const entry = (each) => h("li", { class: each.tone }, place(each), h("span", {}, each.tone === "warn" && "Warning: ", prose(each.message)));
    editor.setAttribute("aria-invalid", errors.length > 0);
    fill(findings, h("ul", { class: "findings" }, verdict && h("li", { class: "good" }, verdict), problems.map(entry)));
    drawGutter();
  }

  async function check() {
    const text = editor.value;
    const found = await post("v1/flows/validate", text);
    const flow = found.valid && (await post("v1/flows/convert", text)).flow;
    if (text !== editor.value || signal.aborted) return;
    complain(null);
    const most = found.max_calls === null ? "" : ` It makes at most ${counted(found.max_calls, "call")}, not counting retries.`;
    report(found.errors, found.warnings, found.valid && `The flow is valid.${most}`);
    if (!flow) return;
    defaults = { ...Object.fromEntries((flow.optional ?? []).map((name) => [name, ""])), ...flow.inputs };
    types = flow.types ?? {};
    show(variables, [defaults, types], () => Object.entries(defaults).map(([name, value]) => variable(name, value)));
  }

  function variable(name, value) {
    const oninput = ({ target }) => typed.set(name, target.value);
    const type = Object.hasOwn(types, name) ? types[name] : null;
    const choices = /^bool(ean)?\??$/.test(type) && typeof type === "string" ? ["true", "false"] : Array.isArray(type) && type.length > 1 && type;
    if (choices && !choices.includes(typed.get(name))) typed.delete(name);
    const unset = ["", value === null || value === "" ? "" : `${asText(value)} (the default)`];
    const control = choices
      ? select({ required: value === null, oninput }, [unset, ...choices.map((each) => [each, each])], typed.get(name))
      : h("textarea", { rows: 1, required: value === null, placeholder: value !== null && asText(value), oninput }, typed.get(name));
    const kind = type ? !choices && (typeof type === "string" ? type : `JSON: ${JSON.stringify(type)}`) : value !== null && typeof value !== "string" && "JSON, like its default";
    return field(name, control, [value === null && "Required", kind].filter(Boolean).join(" · "));
  }

  function given() {
    const read = ([name, text]) => {
      try {
        // The server reads text as a declared type, just as it does for the command line.
        return [name, Object.hasOwn(types, name) || defaults[name] === null || typeof defaults[name] === "string" ? text : JSON.parse(text)];
      } catch {
        throw new Error(`\`${name}\` takes JSON, like its default.`);
      }
    };
    return Object.fromEntries([...typed].filter(([name, text]) => text && Object.hasOwn(defaults, name)).map(read));
  }

  function edited(wait = 350) {
    drawGutter();
    clearTimeout(timer);
    timer = setTimeout(() => check().catch(complain), wait);
    if (editor.value.length < 1e6) sessionStorage.setItem("flow", editor.value);
  }

  function setText(text) {
    editor.value = text;
    edited(0);
  }

  const onsubmit = acting(refusal, async () => {
    try {
      location.hash = runLink((await post("v1/runs", { flow: editor.value, variables: given(), ...valuesOf(options) })).id);
    } catch (error) {
      if (error.code !== "INVALID_FLOW") throw error;
      clearTimeout(timer);
      report(error.problems, []);
      throw new Error(`Nothing was started. The flow has ${counted(error.problems.length, "error")}.`);
    }
  });

  const file = h("input", { type: "file", hidden: true, onchange: async () => file.files[0] && setText(await textOf(file.files[0])) });
  const example = () => get("help/example").then(setText, complain);
  editor.addEventListener("input", () => edited());
  editor.addEventListener("scroll", () => (gutter.scrollTop = editor.scrollTop));
  if (sessionStorage.getItem("flow")) setText(sessionStorage.getItem("flow"));
  else get("help/example").then((text) => editor.value || setText(text), complain);

  const quiet = (label, onclick) => h("button", { type: "button", class: "quiet", onclick }, label);
  const element = h(
    "form",
    { onsubmit },
    h("div", { class: "heading" }, h("h1", {}, "New run")),
    h(
      "div",
      { class: "columns lopsided" },
      h("section", { class: "card" },
        h("div", { class: "heading" }, h("h2", {}, h("label", { for: "flow" }, "Flow")), h("div", { class: "row" }, file, quiet("Open a file", () => file.click()), quiet("Use the example", example))),
        h("div", { class: "editor" }, gutter, editor),
        findings),
      h("section", { class: "card stack" },
        variables,
        field("Input", options[0], "What the flow reads as input, if it does"),
        h("div", { class: "pair" }, field("Budget in dollars", options[1]), field("Model", options[2])),
        field("Run id", options[3]),
        refusal,
        h("button", { class: "primary" }, "Start")),
    ),
  );
  return { element };
}

/** Notepad's "Unicode" is UTF-16, and older Windows programs save in their own code page. */
async function textOf(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const marked = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2).join()];
  try {
    return new TextDecoder(marked ?? "utf-8", { fatal: true }).decode(bytes);
  } catch {
    return new TextDecoder("windows-1252").decode(bytes);
  }
}
