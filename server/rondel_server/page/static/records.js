// The two long tables: a run's requests, and a batch's items.

import { getPage } from "./api.js";
import { empty, h, show, table } from "./dom.js";
import { asText, badge, clock, dollars, number, prose } from "./words.js";

const PAGE = 100;

/** `read` gives a page's rows from a cursor, and `onlyLabel` names the one filter. */
function pagedTab({ refresh }, { onlyLabel, columns, read, cursorOf, cells, nothing, footer }) {
  let cursors = [0];
  let seen = null;
  const turn = (to) => () => {
    cursors = to;
    refresh();
  };
  const only = h("input", { type: "checkbox", onchange: turn([0]) });
  const [rows, pages] = [h("div", { class: "card flush" }), h("nav", { class: "row pages", "aria-label": "Pages" })];

  async function update(run) {
    const stamp = JSON.stringify([cursors, only.checked, run.cost, run.items, run.turns, run.status]);
    if (stamp === seen) return;
    const { found, more } = await read({ after: cursors.at(-1), limit: PAGE }, only.checked);
    seen = stamp;
    show(rows, found, () => (found.length ? table(columns, found.map(cells)) : empty(nothing)));
    show(pages, [stamp, more], () => [
      cursors.length > 1 && h("button", { "data-key": "previous", onclick: turn(cursors.slice(0, -1)) }, "Previous"),
      more && h("button", { "data-key": "next", onclick: turn([...cursors, cursorOf(found.at(-1))]) }, "Next"),
    ]);
  }

  return { element: [h("label", { class: "check" }, only, onlyLabel), rows, pages, footer && h("p", { class: "muted" }, footer)], update };
}

const tokens = (count, part, kind) => (part ? [number(count), h("small", {}, `${number(part)} ${kind}`)] : number(count));

export const ledgerTab = (context) =>
  pagedTab(context, {
    onlyLabel: "Only retries, refusals and unconfirmed calls",
    columns: [["Step", "wide"], ["State"], ["Attempt", "figure"], ["Model"], ["Tokens in", "figure"], ["Tokens out", "figure"], ["Cost", "figure"], ["Sent", "figure"]],
    async read(page, irregular) {
      const { found, more } = await getPage(`${context.path}/cost`, { ...page, irregular });
      return { found: found.calls, more };
    },
    cursorOf: (call) => call.id,
    cells: (call) => [
      [call.path, call.note && h("small", {}, prose(call.note))],
      badge(call.state),
      call.attempt,
      call.model,
      tokens(call.input_tokens, call.cached_tokens, "cached"),
      tokens(call.output_tokens, call.reasoning_tokens, "reasoning"),
      call.usd === null ? (call.state === "in_flight" ? "–" : "unknown") : `$${call.usd}`,
      clock(call.at),
    ],
    nothing: "No such request has been sent.",
    footer: "Every request has a row, written before it was sent. An unconfirmed one was cut off, and may have been charged.",
  });

function brief(value) {
  const text = value === null ? "" : asText(value);
  return text.length <= 160 ? h("div", { class: "text" }, text) : h("details", {}, h("summary", {}, `${text.slice(0, 120)}…`), h("div", { class: "text" }, text));
}

const asLines = (value) =>
  value && typeof value === "object" && !Array.isArray(value) ? Object.entries(value).map(([name, part]) => `${name}: ${asText(part)}`).join("\n") : value;

export const itemsTab = (context) =>
  pagedTab(context, {
    onlyLabel: "Only items that did not pass",
    columns: [["#", "figure"], ["Item", "wide"], ["Result", "wide"], ["State"], ["Score", "figure"], ["Cost", "figure"]],
    read: (page, failed) => getPage(`${context.path}/items`, { ...page, failed }),
    cursorOf: (item) => item.index,
    cells: (item) => [
      number(item.index),
      brief(asLines(item.input)),
      [brief(asLines(item.output)), item.error && h("small", {}, prose(item.error.split("\n")[0]))],
      badge(item.stop_reason),
      number(item.score),
      dollars(item.usd),
    ],
    nothing: "No such item.",
  });
