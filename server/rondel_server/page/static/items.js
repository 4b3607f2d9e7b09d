// A batch's items, and the page of one.

import { changed, choose, runLink } from "./address.js";
import { get, getFile, getPage, save } from "./api.js";
import { card, check, empty, field, h, pages, select, table } from "./dom.js";
import { trouble, useAction, useLoaded } from "./live.js";
import { Loops } from "./loops.js";
import { Entries } from "./timeline.js";
import { brief, code, shown } from "./values.js";
import { badge, counted, dollars, number, prose, rounded, stateOf } from "./words.js";

const PAGE = 100;
const COLUMNS = [["#", "figure"], ["Item", "wide"], ["Result", "wide"], ["State"], ["Score", "figure"], ["Cost", "figure"]];
const FORMATS = { csv: "CSV", jsonl: "JSON lines", xlsx: "Workbook" };

const batchesOf = (run) => run.loops.filter((loop) => loop.items);

/** The path of the one that the address names, or else of the last. */
export const batchMeant = ({ run, values }) => values.loop ?? batchesOf(run).at(-1)?.path;

export function batchPicker(context) {
  const paths = [...new Set([...batchesOf(context.run).map((loop) => loop.path), batchMeant(context)])];
  const onchange = ({ target }) => choose({ loop: target.value, after: null });
  return paths.length > 1 && field("Loop", select({ value: batchMeant(context), onchange }, paths.map((path) => [path, path])));
}

export function Items({ context }) {
  const { id, path, run, values: { after, failed } } = context;
  const only = { loop: batchMeant(context), failed };
  const { data, error } = useLoaded([only, after], [run.cost, run.loops, run.status], () => getPage(`${path}/items`, { ...only, after, limit: PAGE }));
  const [acting, refused] = useAction();
  const download = (format) => acting(async () => save(await getFile(`${path}/items/export`, { ...only, format, flatten: format !== "jsonl" }), `${id}.${format}`));
  const cells = (item) => [
    h("a", { href: runLink(id, ["items", item.index], { loop: only.loop }), "aria-label": `Item ${item.index}` }, number(item.index)),
    brief(item.input),
    [brief(item.output), item.error && h("small", {}, prose(item.error.split("\n")[0]))],
    badge(stateOf(item)),
    rounded(item.score),
    dollars(item.usd),
  ];
  return [
    h("div", { class: "heading" },
      h("div", { class: "row" }, batchPicker(context), check("Only items that did not pass", Boolean(failed), (wanted) => choose({ failed: wanted, after: null }))),
      h("div", { class: "row downloads", role: "group", "aria-label": "Download" }, h("span", { class: "muted" }, "Download"),
        Object.entries(FORMATS).map(([format, label]) => h("button", { onclick: download(format) }, label)))),
    refused,
    trouble(error),
    data && (data.found.length ? table(COLUMNS, data.found.map((item) => [item.index, cells(item)])) : empty("No such item.")),
    pages(
      after > 0 && (failed ? ["First", changed({ after: null })] : ["Previous", changed({ after: Math.max(0, after - PAGE) })]),
      data?.more && ["Next", changed({ after: data.found.at(-1).index })]),
  ];
}

export function Item({ context, index }) {
  const loop = batchMeant(context);
  const under = `${loop}[${index}]`;
  const { data, error } = useLoaded(under, context.stamp, () =>
    Promise.all([getPage(`${context.path}/items`, { loop, after: index - 1, limit: 1 }), get(`${context.path}/loops`, { under })]));
  if (!(index >= 1) || data?.[0].found.length === 0) return empty("The batch has no such item.");
  if (!data) return trouble(error);
  const [{ found: [item], more }, loops] = data;
  const to = (label, rest) => h("a", { key: label, class: "button", href: runLink(context.id, ["items", ...rest], { loop }) }, label);
  const facts = [dollars(item.usd), item.score !== null && `score ${rounded(item.score)}`, item.iterations && counted(item.iterations, "iteration")];
  return [
    trouble(error),
    h("div", { class: "heading" },
      h("h2", {}, `Item ${number(index)} `, badge(stateOf(item)), " ", h("span", { class: "muted" }, facts.filter(Boolean).join(" · "))),
      h("div", { class: "row" }, to("All items", []), index > 1 && to("Previous item", [index - 1]), more && to("Next item", [index + 1]))),
    item.error && h("section", { class: "card failure" }, item.error.includes("\n") ? code(item.error) : prose(item.error)),
    h("div", { class: "columns" }, card("Input", shown(item.input)), item.output !== null && card("Result", shown(item.output))),
    loops.length > 0 && h(Loops, { context, loops }),
    h("div", { class: "reading" }, h("h2", {}, "What happened"), h(Entries, { context, only: { under } })),
  ];
}
