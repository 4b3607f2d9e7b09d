// What a person can do to a run. The open dialog is in the address, so another view can link to it.

import { choose } from "./address.js";
import { post, postOnce } from "./api.js";
import { Dialog } from "./dialog.js";
import { field, h } from "./dom.js";
import { ForkDialog } from "./fork.js";
import { useAction, useTyped } from "./live.js";

const DIALOGS = { steer: SteerDialog, cancel: CancelDialog, hurry: HurryDialog, fork: ForkDialog };

export const opener = (label, dialog) => h("button", { key: dialog, onclick: () => choose({ do: dialog }) }, label);

export function Actions({ context }) {
  const { path, run, values, refresh } = context;
  const [acting, refused] = useAction(`${run.status} ${run.waiting_for}`);
  const button = (key, label, send) => h("button", { key, onclick: acting(() => send().finally(refresh)) }, label);
  const isLive = !run.ended_at;
  const isPaused = run.waiting_for === "unpause";
  const canResume = !run.deleted && (run.status === "failed" || run.waiting_for === "worker");
  return h(
    "div",
    {},
    h("div", { class: "row end" },
      canResume && button("resume", "Resume", () => postOnce(`${path}/resume`)),
      isLive && opener("Steer", "steer"),
      isLive && button("pause", isPaused ? "Unpause" : "Pause", () => post(`${path}/${isPaused ? "unpause" : "pause"}`)),
      isLive && opener("Cancel", "cancel"),
      !run.deleted && opener("Fork", "fork")),
    refused,
    Object.hasOwn(DIALOGS, values.do ?? "") && h(DIALOGS[values.do], { context }),
  );
}

function SteerDialog({ context: { path, refresh } }) {
  const [text, setText] = useTyped(`${path} steer`);
  async function act() {
    await postOnce(`${path}/steer`, { text }).finally(refresh);
    setText("");
  }
  const note = h("textarea", { name: "text", rows: 4, required: true, value: text, oninput: ({ target }) => setText(target.value) });
  return h(Dialog, { title: "Steer", confirm: "Send", act }, field("A note for the next turn", note, "It is added to one prompt, and shows in the timeline."));
}

function CancelDialog({ context: { path, refresh } }) {
  return h(Dialog, { title: "Cancel this run?", confirm: "Cancel the run", act: () => post(`${path}/cancel`).finally(refresh) },
    h("p", {}, "Calls in flight are closed. The transcript, the bill and the best draft are kept, and you can fork it later."));
}

function HurryDialog({ context: { path, refresh } }) {
  return h(Dialog, { title: "Stop waiting?", confirm: "Hurry the run", act: () => post(`${path}/hurry`).finally(refresh) },
    h("p", {}, "Answers that the provider has finished are kept. All the rest is sent now, at the full price."));
}
