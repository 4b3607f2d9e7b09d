// The page of one item of a batch, or one task of a plan.

import { runLink } from "./address.js";
import { get } from "./api.js";
import { fileDiffs } from "./diffs.js";
import { card, empty, h } from "./dom.js";
import { heldBefore, isPlan, selection, stateOfItem } from "./items.js";
import { trouble, useLoaded } from "./live.js";
import { Loops } from "./loops.js";
import { errorText } from "./output.js";
import { Entries } from "./timeline.js";
import { body, shown } from "./values.js";
import { badge, counted, dollars, number, rounded } from "./words.js";

async function load(path, only, index) {
  const first = async (values) => (await get(`${path}/items`, { ...values, limit: 1 }))[0];
  const [item, previous, next, loops] = await Promise.all([
    first({ loop: only.loop, after: index - 1 }),
    first({ ...only, before: index }),
    first({ ...only, after: index }),
    get(`${path}/loops`, { under: `${only.loop}[${index}]` }),
  ]);
  return { item, previous, next, loops };
}

export function Item({ context, index }) {
  const { id, run, flow } = context;
  const only = selection(context);
  const isNumber = Number.isInteger(index) && index >= 1;
  const { data, error } = useLoaded([only, index], context.stamp, () => (isNumber ? load(context.path, only, index) : {}));
  if (!data) return trouble(error);
  const { item, previous, next, loops } = data;
  if (!item) return empty("The batch has no such item.");

  const isTask = isPlan(flow, run.loops.find((loop) => loop.path === only.loop));
  const noun = isTask ? "task" : "item";
  const to = (label, ...rest) => h("a", { key: label, class: "button", href: runLink(id, ["items", ...rest], only) }, label);
  const facts = [dollars(item.usd), item.score !== null && `score ${rounded(item.score)}`, item.iterations && counted(item.iterations, isTask ? "attempt" : "iteration")];
  const reason = item.change?.reason ?? item.error;
  const again = run.ended_at && h("a", { class: "further", href: runLink(id, [], { do: "fork", redo: index }) }, `Try this ${noun} again`);
  return [
    trouble(error),
    h("div", { class: "heading" },
      h("h2", {}, `${isTask ? "Task" : "Item"} ${number(index)} `, badge(stateOfItem(item)), " ", h("span", { class: "muted" }, facts.filter(Boolean).join(" · "))),
      h("div", { class: "row" },
        to(only.failed ? `All ${noun}s that did not pass` : `All ${noun}s`),
        previous && to(`Previous ${noun}`, previous.index),
        next && to(`Next ${noun}`, next.index))),
    reason && h("section", { class: "card failure" }, errorText(reason), again),
    h("div", { class: "columns" },
      h("div", {},
        isTask ? card("The task", body(item.input.text)) : card("Input", shown(item.input)),
        isTask && item.change?.summary && card("What it said it did", body(item.change.summary))),
      h("div", {},
        !isTask && item.output !== null && card("Result", shown(item.output)),
        item.change && h(Changes, { context, loop: only.loop, item }))),
    !isTask && loops.length > 0 && h(Loops, { context, loops }),
    h("div", { class: "reading" }, h("h2", {}, "What happened"), h(Entries, { context, only: { under: `${only.loop}[${index}]` } })),
  ];
}

function Changes({ context, loop, item }) {
  const { data, error } = useLoaded([loop, item.index], item.change, () => get(`${context.path}/diff`, { loop, item: item.index }));
  return card(
    item.change.passed ? "What it changed" : "What it tried, which is not on the branch",
    heldBefore(item) && h("p", { class: "notice" }, heldBefore(item)),
    trouble(error),
    data && fileDiffs(data.files),
  );
}
