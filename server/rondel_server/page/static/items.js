// A batch's items, or a plan's tasks.

import { changed, choose, runLink } from "./address.js";
import { get, getFile, getPage, save } from "./api.js";
import { check, empty, field, h, pages, select, table } from "./dom.js";
import { trouble, useAction, useLoaded } from "./live.js";
import { readableLines } from "./output.js";
import { brief, writtenOf } from "./values.js";
import { badge, dollars, excerpt, number, prose, rounded, stateOf } from "./words.js";

const PAGE = 100;
const OF_ITEMS = [["#", "figure"], ["Item", "wide"], ["Result", "wide"], ["State"], ["Score", "figure"], ["Cost", "figure"]];
const OF_TASKS = [["#", "figure"], ["Task", "wide"], ["State"], ["Attempts", "figure"], ["Cost", "figure"]];
const FORMATS = { csv: "CSV", jsonl: "JSON lines", xlsx: "Workbook" };
const ORDERS = [["", "As in the input"], ["worst", "Worst score first"], ["best", "Best score first"]];
const FIRST_PAGE = { after: null, before: null };

const batchesOf = (run) => run.loops.filter((loop) => loop.items);

/** The path of the one that the address names, or else of the last. */
export const batchMeant = ({ run, values }) => values.loop ?? batchesOf(run).at(-1)?.path;

/** Which items the reader has chosen, and in what order. It goes along to each item's page, and back. */
export const selection = (context) => ({ loop: batchMeant(context), failed: context.values.failed, order: context.values.order });

/** A task is done only if its work is on the branch. */
export const stateOfItem = (item) => (item.change ? (item.change.passed ? "done" : "stuck") : stateOf(item));

export const heldBefore = ({ change }) => change?.passed && change.check_held_before && "The check held before it too, so it does not show that the task was done.";

export function batchPicker(context) {
  const paths = [...new Set([...batchesOf(context.run).map((loop) => loop.path), batchMeant(context)])];
  const onchange = ({ target }) => choose({ ...FIRST_PAGE, loop: target.value });
  return paths.length > 1 && field("Loop", select({ value: batchMeant(context), onchange }, paths.map((path) => [path, path])));
}

async function loadPage(path, only, { after, before }) {
  if (!before) {
    const { found, more } = await getPage(path, { ...only, after, limit: PAGE });
    return { items: found, hasEarlier: after > 0, hasLater: more };
  }
  const found = await get(path, { ...only, before, limit: PAGE + 1 });
  return { items: found.slice(-PAGE), hasEarlier: found.length > PAGE, hasLater: true };
}

const itemCells = (item) => [
  brief(item.input),
  [brief(item.output), item.error && h("small", {}, prose(excerpt(readableLines(item.error).join(" "), 240)))],
  badge(stateOf(item)),
  rounded(item.score),
];

function taskCells(item, href) {
  const title = item.change?.title ?? item.input?.title;
  const [first, ...rest] = readableLines(item.change?.reason ?? item.change?.summary ?? "");
  return [
    [
      typeof title === "string" ? h("a", { class: "name", href }, title) : brief(item.input),
      h("small", {}, excerpt(first, 200), rest.length > 0 && ` … ${excerpt(rest.at(-1), 160)}`),
    ],
    [badge(stateOfItem(item)), heldBefore(item) && h("small", {}, "held before")],
    number(item.iterations),
  ];
}

export function Items({ context }) {
  const { id, path, run, flow, values } = context;
  const only = selection(context);
  const { data, error } = useLoaded([only, values.after, values.before], context.stamp, () => loadPage(`${path}/items`, only, values));
  const [acting, refused] = useAction();
  const download = (format) => acting(async () => save(await getFile(`${path}/items/export`, { ...only, format, flatten: format !== "jsonl" }), `${id}.${format}`));
  const areTasks = isPlan(flow, run.loops.find((loop) => loop.path === only.loop));
  const isScored = values.order || run.loops.find((loop) => loop.path === only.loop)?.items?.scored > 0;
  function row(item) {
    const href = runLink(id, ["items", item.index], only);
    const link = h("a", { href, "aria-label": `Item ${item.index}` }, number(item.index));
    return [item.index, [link, ...(areTasks ? taskCells(item, href) : itemCells(item)), dollars(item.usd)]];
  }
  return [
    h("div", { class: "heading" },
      h("div", { class: "row choices" },
        batchPicker(context),
        isScored && field("Order", select({ value: values.order ?? "", onchange: ({ target }) => choose({ ...FIRST_PAGE, order: target.value }) }, ORDERS)),
        check(`Only ${areTasks ? "tasks" : "items"} that did not pass`, Boolean(values.failed), (failed) => choose({ ...FIRST_PAGE, failed }))),
      h("div", { class: "row downloads", role: "group", "aria-label": "Download" }, h("span", { class: "muted" }, "Download"),
        Object.entries(FORMATS).map(([format, label]) => h("button", { class: "choice", onclick: download(format) }, label)))),
    refused,
    trouble(error),
    data && (data.items.length ? table(areTasks ? OF_TASKS : OF_ITEMS, data.items.map(row)) : empty("No such item.")),
    data?.items.some(heldBefore) && h("p", { class: "muted" }, "“Held before”: the check passed before that task too. So the task broke nothing, but nothing shows that it was done."),
    data && pages(
      data.hasEarlier && ["Previous", changed({ after: null, before: data.items[0]?.index })],
      data.hasLater && ["Next", changed({ before: null, after: data.items.at(-1)?.index })]),
  ];
}

export const isPlan = (flow, loop) => Boolean(loop && writtenOf(flow, loop.id, "for_each")?.plan);
