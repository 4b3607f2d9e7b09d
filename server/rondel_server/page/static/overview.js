// The loop as a loop: its steps, its scores and costs, its drafts, and what came of it.

import { get, post } from "./api.js";
import { chart } from "./chart.js";
import { field, fill, h, select, show } from "./dom.js";
import { draftsCard } from "./drafts.js";
import { triesCard } from "./tries.js";
import { UNITS, asText, body, counted, number } from "./words.js";

const LONGEST_MARKDOWN = 100000;

export function overviewTab(context) {
  const [name, ring, plot] = [h("div", { class: "heading" }), h("div", {}), h("div", {})];
  const loopCard = h("section", { class: "card", hidden: true }, name, ring, plot);
  const [failure, steps] = [h("div", {}), h("div", {})];
  const drafts = draftsCard(context);
  const tries = triesCard(context);
  const output = outputCard();
  let wantedLoop = null;
  let known = {};
  new ResizeObserver(context.refresh).observe(plot);

  function chooseLoop({ target }) {
    wantedLoop = target.value;
    context.refresh();
  }

  async function update(run) {
    const loop = run.loops.find((each) => each.path === wantedLoop) ?? run.loops.findLast((each) => !each.path.includes("["));
    show(failure, run.error, () => run.error?.message.includes("\n") && h("section", { class: "card failure" }, h("h2", {}, run.error.code), body(run.error.message)));
    show(steps, loop ? null : run.steps, () => !loop && stepsCard(run.steps));
    loopCard.hidden = !loop;
    const stamp = JSON.stringify([loop, run.cost, run.status]);
    const [iterations, flow] = await Promise.all([
      loop && stamp !== known.stamp ? get(`${context.path}/iterations`, { loop: loop.path }) : known.iterations,
      context.flow(),
      output.update(run),
    ]);
    known = { stamp, iterations };
    const chosen = await drafts.update(loop, iterations);
    await tries.update(run, loop, stamp);
    if (!loop) return;
    const [unit, paths] = [UNITS[loop.kind], run.loops.map((each) => each.path)];
    show(name, [paths, loop.path, loop.iterations], () => [
      h("h2", {}, loop.path, " ", h("span", { class: "muted" }, `${number(loop.iterations)} of ${counted(loop.max_iterations, unit)}`)),
      paths.length > 1 && field("Loop", select({ "data-key": "loop", onchange: chooseLoop }, paths.map((path) => [path, path]), loop.path)),
    ]);
    const running = [...run.steps.filter((step) => step.status === "running").map((step) => step.path), ...context.speech.paths()];
    const active = running.filter((path) => path.startsWith(`${loop.path}[`)).map((path) => path.slice(loop.path.length).split("/").slice(1).find((part) => !/^(try|sample|best)\.\d+$/.test(part)));
    show(ring, [loop.path, active], () => diagram(findLoop(flow, loop), active));
    const options = { unit, width: plot.clientWidth, chosen, choose: loop.kind === "repeat" ? drafts.choose : null };
    show(plot, [stamp, options], () => iterations.length > 0 && options.width > 0 && chart(iterations, options));
  }

  const columns = h("div", { class: "columns" }, h("div", {}, loopCard, steps), h("div", {}, drafts.element, tries.element, context.speech.element, output.element));
  return { element: [failure, columns], update };
}

function findLoop(part, loop) {
  if (part?.id === loop.id && part[loop.kind]) return part[loop.kind];
  for (const child of part && typeof part === "object" ? Object.values(part) : []) {
    const found = findLoop(child, loop);
    if (found) return found;
  }
  return null;
}

function diagram(loop, active) {
  if (!loop) return null;
  const parts = (loop.parties ?? loop.steps ?? [...loop.propose, ...loop.measure]).filter((part) => part.listed !== false);
  const check = (each) => (typeof each === "string" ? h("code", {}, each) : each.marker ? ["a reply says ", h("code", {}, each.marker)] : each.judge ? "a judge agrees" : "a function agrees");
  const until = (loop.until ?? []).map((each, at) => [at > 0 && " and ", check(each)]);
  const again = until.length ? ["again until ", until] : loop.over || loop.file ? "again for each item" : "again, up to the cap";
  return h(
    "div",
    { class: "ring" },
    h("ol", {}, parts.map((part) => h("li", { "aria-current": active.includes(part.id ?? part.name) && "step" }, part.id ?? part.name))),
    h("p", {}, h("span", {}, "↺ ", again)),
  );
}

const stepsCard = (steps) =>
  h("section", { class: "card" }, h("h2", {}, "Steps"), h("ol", { class: "steps" }, steps.slice(-50).map((step) => h("li", {}, step.path, " ", h("span", { class: "muted" }, step.status)))));

const built = (node) => (typeof node === "string" ? node : h(node[0], node[1], node.slice(2).map(built)));

function outputCard() {
  const [title, content] = [h("h2", {}), h("div", { class: "output" })];
  const plain = h("input", { type: "checkbox", onchange: draw });
  const toggle = h("label", { class: "check" }, plain, "Plain text");
  const element = h("section", { class: "card", hidden: true }, h("div", { class: "heading" }, title, toggle), content);
  let text = null;
  let tree = null;

  function draw() {
    toggle.hidden = !tree;
    fill(content, tree && !plain.checked ? h("div", { class: "markdown" }, tree.map(built)) : body(text));
  }

  async function update(run) {
    element.hidden = run.output === null;
    title.textContent = run.status === "completed" ? "Output" : "Best output so far";
    // The rest of a talk's value is the conversation, which has its own tab.
    const value = run.output?.transcript && typeof run.output.final === "string" ? run.output.final : run.output;
    if (value === null || asText(value) === text) return;
    const isProse = typeof value === "string" && value.length < LONGEST_MARKDOWN;
    tree = isProse ? await post("help/markdown", { text: value }) : null;
    text = asText(value);
    content.classList.toggle("code", typeof value !== "string");
    draw();
  }

  return { element, update };
}
