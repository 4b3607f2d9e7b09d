// Which cases got better, and which got worse.

import { runLink } from "./address.js";
import { get } from "./api.js";
import { few, h } from "./dom.js";
import { trouble, useLoaded } from "./live.js";
import { brief } from "./values.js";
import { counted, number, rounded } from "./words.js";

const MOST_SHOWN = 3;

const inWords = (name) => (name === "0" ? "the start" : `try ${name}`);

/** The try named `of` against the best that it was made from. With no `of`: the best against the start, in the last comparison. */
export function Cases({ context, loop, of, stamp }) {
  const { data, error } = useLoaded([loop.path, of], stamp, () => get(`${context.path}/cases`, { loop: loop.path, of }));
  const total = data && data.better.length + data.worse.length + data.same;
  if (!total) return trouble(error);
  const score = (value, under) => h("a", { href: runLink(context.id, ["timeline"], { under }), title: "How it was measured" }, value === null ? "no score" : rounded(value));
  const line = ({ case: content, before, after, paths }) =>
    h("li", { key: paths[1] }, brief(content), h("span", {}, score(before, paths[0]), " → ", score(after, paths[1])));
  const list = (title, kind, changes) =>
    changes.length > 0 && h("div", { class: kind }, h("h3", {}, title), few(changes, MOST_SHOWN, "cases", (some) => h("ul", { class: "cases" }, some.map(line))));
  return h(
    "div",
    { class: "changes" },
    trouble(error),
    h("p", {}, `On ${counted(total, data.held_out ? "held-out case" : "case")}, against ${inWords(data.tries[0])}: `,
      `${number(data.better.length)} better, ${number(data.worse.length)} worse, ${number(data.same)} the same.`),
    h("div", { class: "sides" }, list("Got worse", "worse", data.worse), list("Got better", "better", data.better)),
  );
}
