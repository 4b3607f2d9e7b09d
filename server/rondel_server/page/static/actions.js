// What a person can do to a run.

import { post } from "./api.js";
import { field, h, select, show } from "./dom.js";
import { acting } from "./live.js";
import { body, runLink } from "./words.js";

export function actionBar({ path, refresh, signal }) {
  const element = h("div", { class: "row" });
  const refusal = h("p", { class: "refusal", role: "alert" });
  const send = (action, values) => post(`${path}/${action}`, values).finally(refresh);
  const button = (label, onclick, key = label) => h("button", { "data-key": key, onclick }, label);
  const direct = (label, action, key) => button(label, acting(refusal, () => send(action)), key);
  let latest;

  const steer = () =>
    ask(signal, "Steer", "Send", [field("A note for the next turn", h("textarea", { name: "text", rows: 4, required: true }), "It is added to one prompt, and shows in the conversation.")],
      (values) => send("steer", values));
  const cancel = () =>
    ask(signal, "Cancel this run?", "Cancel the run", [h("p", {}, "Calls in flight are closed. The transcript, the bill and the best draft are kept, and you can fork it later.")],
      () => send("cancel"));
  const fork = () =>
    ask(signal, "Fork", "Start the fork", forkFields(latest), async (values) => {
      location.hash = runLink((await post(`${path}/fork`, values)).id);
    });

  return {
    element,
    refusal,
    update(run) {
      latest = run;
      const [live, paused] = [!run.ended_at, run.waiting_for === "unpause"];
      const stuck = !run.deleted && (run.status === "failed" || run.waiting_for === "worker");
      show(element, [live, paused, stuck, run.deleted], () => [
        stuck && direct("Resume", "resume"),
        live && [button("Steer", steer), paused ? direct("Unpause", "unpause", "Pause") : direct("Pause", "pause"), button("Cancel", cancel)],
        !run.deleted && button("Fork", fork),
      ]);
    },
  };
}

function forkFields(run) {
  const loops = [...new Map(run.loops.filter((loop) => loop.kind !== "for_each").map((loop) => [loop.id, loop])).values()];
  const count = (name, min, placeholder) => h("input", { name, type: "number", min, placeholder });
  return [
    h("p", {}, "A new run that reuses this one's turns, unbilled, up to the first that differs."),
    loops.length > 1 && field("Loop", select({ name: "loop" }, loops.map((loop) => [loop.id, loop.id]))),
    loops.length > 0 && h("div", { class: "pair" },
      field("Reuse up to iteration", count("after_iteration", 0, "All")),
      field("New cap", count("max_iterations", 1, loops.length === 1 ? loops[0].max_iterations : "As it was"))),
    run.items && field("Items to do again", h("input", { name: "redo", value: run.items.failed ? "failed" : null }), "failed, or indexes such as 3,17-20"),
    h("div", { class: "pair" },
      field("Model for new turns", h("input", { name: "model", placeholder: "As it was" })),
      field("Budget in dollars", h("input", { name: "max_usd", type: "number", min: 0, step: "any", placeholder: "As it was" }))),
  ];
}

/** The controls that have been filled in, with numbers as numbers. */
export const valuesOf = (controls) =>
  Object.fromEntries([...controls].filter((each) => each.name && each.value !== "").map((each) => [each.name, each.type === "number" ? each.valueAsNumber : each.value]));

function ask(signal, title, confirm, fields, act) {
  const refusal = h("p", { class: "refusal", role: "alert" });
  const close = () => dialog.close();
  const onsubmit = acting(refusal, ({ target }) => act(valuesOf(target.elements)).then(close));
  const buttons = h("div", { class: "row end" }, h("button", { type: "button", onclick: close }, "Back"), h("button", { class: "primary" }, confirm));
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, h("form", { onsubmit }, h("h2", {}, title), fields, refusal, buttons));
  signal.addEventListener("abort", close);
  document.body.append(dialog);
  dialog.showModal();
}

export function approvalCards({ path, refresh }) {
  const element = h("div", {});
  const cards = new Map();

  function card({ id, step, text }) {
    const comment = h("input", {});
    const refusal = h("p", { class: "refusal", role: "alert" });
    const answer = (action) => acting(refusal, () => post(`${path}/${action}`, { request: id, comment: comment.value || null, by: "web" }).finally(refresh));
    return h(
      "section",
      { class: "card approval" },
      h("h2", {}, "Approval needed at ", h("code", {}, step)),
      body(text),
      h("div", { class: "row" }, field("Comment, if any", comment), h("button", { class: "primary", onclick: answer("approve") }, "Approve"), h("button", { onclick: answer("reject") }, "Reject")),
      refusal,
    );
  }

  return {
    element,
    // Card by card, so that a comment being typed outlives another approval's arrival.
    update({ approvals }) {
      const pending = approvals.slice(0, 20);
      for (const [id, old] of cards) {
        if (pending.some((each) => each.id === id)) continue;
        if (old.contains(document.activeElement)) element.closest("main").focus({ preventScroll: true });
        cards.delete(id);
        old.remove();
      }
      for (const each of pending) if (!cards.has(each.id)) cards.set(each.id, element.appendChild(card(each)));
    },
  };
}
