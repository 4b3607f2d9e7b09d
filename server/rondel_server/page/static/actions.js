// What a person can do to a run.

import { post, postOnce } from "./api.js";
import { Dialog } from "./dialog.js";
import { field, h, useState } from "./dom.js";
import { ForkDialog } from "./fork.js";
import { useAction } from "./live.js";

export function Actions({ context }) {
  const { path, run, refresh } = context;
  const [[open, setOpen], [acting, refused]] = [useState(null), useAction()];
  const send = (action, values) => post(`${path}/${action}`, values).finally(refresh);
  const direct = (label, action) => h("button", { onclick: acting(() => send(action)) }, label);
  const asking = (label) => h("button", { onclick: () => setOpen(label) }, label);
  const onclose = () => setOpen(null);
  const isLive = !run.ended_at;
  return h(
    "div",
    {},
    h("div", { class: "row" },
      !run.deleted && (run.status === "failed" || run.waiting_for === "worker") && direct("Resume", "resume"),
      isLive && asking("Steer"),
      run.waiting_for === "batch" && direct("Hurry", "hurry"),
      isLive && (run.waiting_for === "unpause" ? direct("Unpause", "unpause") : direct("Pause", "pause")),
      isLive && asking("Cancel"),
      !run.deleted && asking("Fork")),
    refused,
    open === "Steer" && h(Dialog, { title: "Steer", confirm: "Send", onclose, act: (values) => postOnce(`${path}/steer`, values).finally(refresh) },
      field("A note for the next turn", h("textarea", { name: "text", rows: 4, required: true }), "It is added to one prompt, and shows in the timeline.")),
    open === "Cancel" && h(Dialog, { title: "Cancel this run?", confirm: "Cancel the run", onclose, act: () => send("cancel") },
      h("p", {}, "Calls in flight are closed. The transcript, the bill and the best draft are kept, and you can fork it later.")),
    open === "Fork" && h(ForkDialog, { context, onclose }),
  );
}
