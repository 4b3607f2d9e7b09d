// What needs a person, each with the action that mends it.

import { runLink } from "./address.js";
import { get, post, postOnce, runPath } from "./api.js";
import { few, h } from "./dom.js";
import { trouble, useAction, useLoaded } from "./live.js";
import { badge, counted, prose, when } from "./words.js";

const MOST_NEEDS = 10;
const MOST_TASKS = 3;
const STATES = { approval: "approval", worker: "worker", budget: "budget", key: "key", failure: "failed", child: "child", stuck: "stuck" };

export function Needs({ ticks, refresh }) {
  const { data: needs, error } = useLoaded("needs", ticks, () => get("v1/needs"));
  if (!needs) return error?.code !== "OFFLINE" && error?.code !== "UNAUTHORIZED" && trouble(error);
  const row = (need) => h(Need, { key: `${need.run} ${need.kind}`, need, refresh });
  return needs.length > 0 && h("section", { class: "card needs" },
    h("h2", {}, "Needs a person ", h("span", { class: "muted" }, counted(needs.length, "thing"))),
    few(needs, MOST_NEEDS, "things", (some) => h("ul", {}, some.map(row))),
    h("small", {}, "A run that has ended stays here for a week, or until it is resumed, forked or dismissed."));
}

function Need({ need, refresh }) {
  const [acting, refused] = useAction();
  const path = runPath(need.run);
  const button = (label, send, kind) => h("button", { class: kind, onclick: acting(() => send().finally(refresh)) }, label);
  const link = (label, values) => h("a", { class: "button primary", href: runLink(need.run, [], values) }, label);
  const resume = button("Resume", () => postOnce(`${path}/resume`), "primary");
  const mend = {
    approval: link("Answer"),
    worker: resume,
    key: resume,
    failure: resume,
    child: link("Run it again", { do: "fork" }),
    budget: link("Raise the budget", { do: "fork" }),
    stuck: need.has_ended ? link("Try again", { do: "fork", redo: "failed" }) : link("See why", { failed: true }),
  }[need.kind];
  const task = (each) => h("li", {}, h("a", { href: runLink(need.run, ["items", each.index], { loop: need.loop, failed: true }) }, `${each.index}. ${each.title}`));
  return h(
    "li",
    { "data-kind": need.kind },
    h("div", {},
      h("p", {}, badge(STATES[need.kind]), " ", h("a", { class: "name", href: runLink(need.run) }, need.flow, " ", h("code", {}, need.run)), " ", h("span", { class: "muted" }, when(need.since))),
      h("p", { class: "text" }, need.kind === "approval" ? need.explanation : prose(need.explanation)),
      need.kind === "key" && h("small", {}, "Mend the key or the account first. A worker reads its keys when it starts."),
      need.stuck.length > 0 && few(need.stuck, MOST_TASKS, "tasks", (some) => h("ul", { class: "stuck" }, some.map(task))),
      refused),
    h("div", { class: "row" }, mend, need.has_ended && button("Dismiss", () => post(`${path}/dismiss`))),
  );
}
