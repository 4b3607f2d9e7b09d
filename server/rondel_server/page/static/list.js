// All runs, newest first. The filters and the page are in the address, so Back works and a link can be shared.

import { getPage, query } from "./api.js";
import { empty, field, h, select, show, table } from "./dom.js";
import { keepFresh } from "./live.js";
import { UNITS, badge, capital, counted, number, runLink, spend, stateOf, tags, when } from "./words.js";

const STATUSES = ["running", "waiting", "completed", "failed", "cancelled"];
const SPANS = [["", "Any time"], ["1h", "Last hour"], ["24h", "Last day"], ["7d", "Last week"], ["30d", "Last 30 days"]];
const COLUMNS = [["Run", "wide"], ["State"], ["Progress"], ["Best score", "figure"], ["Spend", "figure"], ["Started", "figure"]];

export function listView(signal) {
  document.title = "Runs · Rondel";
  let wanted = null;
  const apply = (event) => {
    event.preventDefault();
    location.hash = `#/?${query(Object.fromEntries(new FormData(filters)))}`;
  };
  const filters = h(
    "form",
    { class: "row filters", role: "search", onchange: apply, onsubmit: apply },
    field("State", select({ name: "status" }, [["", "All"], ...STATUSES.map((each) => [each, capital(each)])])),
    field("Started", select({ name: "since" }, SPANS)),
    field("Flow", h("input", { name: "flow", type: "search", placeholder: "Its whole name" })),
    field("Tag", h("input", { name: "tag", type: "search", placeholder: "KEY=VALUE" })),
  );
  const rows = h("div", { class: "card flush" });
  const pages = h("nav", { class: "row pages", "aria-label": "Pages" });

  const refresh = keepFresh(signal, 1500, async () => {
    await null; // The router names the filters just after it has built this view.
    const asked = wanted;
    const { found, more } = await getPage("v1/runs", { ...asked, limit: 50 });
    if (asked !== wanted) return;
    show(rows, [found, asked], () => (found.length ? table(COLUMNS, found.map(cells)) : nothing(asked)));
    const link = (label, before) => h("a", { class: "button", "data-key": label, href: `#/?${query({ ...asked, before })}` }, label);
    show(pages, [asked, more && found.at(-1).id], () => [asked.before && link("Newest", null), more && link("Older", found.at(-1).id)]);
  });

  return {
    element: h("div", {}, h("div", { class: "heading" }, h("h1", {}, "Runs"), h("a", { class: "button primary", href: "#/new" }, "Start a run")), filters, rows, pages),
    go(_, values) {
      if (wanted) scrollTo(0, 0);
      wanted = Object.fromEntries(values);
      for (const control of filters.elements) control.value = wanted[control.name] ?? "";
      refresh();
    },
  };
}

const nothing = (asked) =>
  Object.keys(asked).length ? empty("No run fits these filters.") : empty("There are no runs yet. ", h("a", { href: "#/new" }, "Start the example"), ", which needs no key.");

function cells(run) {
  const loop = run.loops.findLast((each) => !each.path.includes("["));
  const scores = loop?.scores.filter((score) => score !== null) ?? [];
  return [
    [h("a", { class: "name", href: runLink(run.id), "data-key": run.id }, run.flow, " ", h("code", {}, run.id)), tags(run)],
    badge(stateOf(run)),
    loop ? progress(loop) : counted(run.turns, "turn"),
    scores.length ? number(scores.reduce((best, score) => Math.max(best, score))) : "–",
    spend(run.cost),
    when(run.created_at),
  ];
}

function progress(loop) {
  const done = loop.items ? loop.items.passed + loop.items.failed : loop.iterations;
  const failed = loop.items?.failed ? `, ${number(loop.items.failed)} did not pass` : "";
  return h(
    "span",
    { class: "progress" },
    h("progress", { value: done, max: loop.max_iterations || 1, "aria-hidden": "true" }),
    `${number(done)} of ${counted(loop.max_iterations, UNITS[loop.kind])}${failed}`,
  );
}
