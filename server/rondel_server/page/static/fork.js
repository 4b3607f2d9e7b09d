// The dialog that starts a fork, and first says what it would reuse and pay for.

import { runLink } from "./address.js";
import { get, post, postOnce } from "./api.js";
import { Dialog, valuesOf } from "./dialog.js";
import { field, h, select, useLayoutEffect, useState } from "./dom.js";
import { inOwnWords, useLoaded } from "./live.js";
import { prose } from "./words.js";

const form = () => document.querySelector("dialog form");
const count = (name, min, placeholder, defaultValue) => h("input", { name, type: "number", min, placeholder, defaultValue });
const amount = (name, now) => h("input", { name, type: "number", min: 0, step: "any", placeholder: now ?? "As it was" });
const pair = (...fields) => h("div", { class: "pair" }, fields);

export function ForkDialog({ context: { path, run, values: { redo } } }) {
  const [values, setValues] = useState(null);
  const read = () => setValues(valuesOf(form().elements));
  const spent = useLoaded(path, null, () => get(`${path}/timeline`, { kind: "budget", limit: 1 })).data?.[0]?.data;
  useLayoutEffect(read, [spent]);
  const preview = useLoaded(values, null, () => values && post(`${path}/fork`, { ...values, dry_run: true }));

  const spentIn = spent?.loop?.split("/").at(-1);
  const loops = [...new Map(run.loops.filter((loop) => loop.kind !== "for_each").map((loop) => [loop.id, loop])).values()];
  const ids = [...new Set([spentIn, ...loops.map((loop) => loop.id)].filter(Boolean))];
  const isLimited = run.items && run.items.available > run.items.total;
  const act = (given) => postOnce(`${path}/fork`, given);
  const after = (fork) => location.assign(runLink(fork.id));
  const { explanation, warnings } = preview.data ?? preview.earlier ?? {};
  return h(
    Dialog,
    { title: "Fork", confirm: "Start the fork", act, after, oninput: read },
    spent && h("p", { class: "notice" }, prose(spent.reason)),
    ids.length > 1 && field("Loop", select({ key: spentIn, name: "loop" }, ids.map((id) => [id, id]))),
    loops.length > 0 && pair(
      field("Reuse up to iteration", count("after_iteration", 0, "All")),
      field("New cap", count("max_iterations", 1, loops.length === 1 ? loops[0].max_iterations : "As it was"))),
    run.items && field("Items to do again", h("input", { name: "redo", defaultValue: redo, placeholder: "None" }), "failed, or indexes such as 3,17-20. Their turns are paid for again."),
    isLimited && field("Only the first so many items", count("limit", 1, `All ${run.items.available}`), `This run was limited to ${run.items.total}.`),
    pair(field("Budget in dollars", amount("max_usd", run.budget?.usd)), field("Most calls", count("max_calls", 1, run.budget?.calls ?? "As it was"))),
    spentIn && pair(field("The loop's budget in dollars", amount("loop_max_usd")), field("The loop's most calls", count("loop_max_calls", 1, "As it was"))),
    !run.program && field("Model for new turns", h("input", { name: "model", placeholder: "As it was" })),
    h("div", { class: "preview", role: "status", "aria-busy": !preview.data && !preview.error },
      preview.error
        ? h("span", { class: "refusal" }, inOwnWords(preview.error, form()))
        : explanation && [h("p", {}, prose(explanation)), warnings.map((each) => h("p", { class: "notice" }, prose(each)))]),
  );
}
