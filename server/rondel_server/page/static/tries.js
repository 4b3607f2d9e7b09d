// The latest tries of an `optimize`, and why each was kept or not.

import { get } from "./api.js";
import { h, show } from "./dom.js";

const MOST_SHOWN = 50;

export function triesCard({ path }) {
  const list = h("ol", { class: "steps" });
  const element = h("section", { class: "card", hidden: true }, h("h2", {}, "Tries"), list);
  let fetched = null;

  async function update(run, loop, stamp) {
    element.hidden = loop?.kind !== "optimize" || run.deleted;
    if (element.hidden || fetched === stamp) return;
    const tries = (await get(`${path}/tries`, { loop: loop.path })).slice(-MOST_SHOWN).reverse();
    fetched = stamp;
    show(list, tries, () => tries.map(row));
  }

  return { element, update };
}

function row(made) {
  const name = `${made.iteration}.${made.candidate}${made.score === null ? "" : ` · score ${Number(made.score.toPrecision(6))}`}`;
  return h("li", {}, h("strong", {}, name, made.kept && " · kept"), " ", made.summary, " ", h("span", { class: "muted" }, made.reason?.slice(0, 300) ?? ""));
}
