// Questions for a person, each beside what it is about.

import { get, post } from "./api.js";
import { few, field, h, useEffect, useRef, useState } from "./dom.js";
import { answerInWords } from "./entries.js";
import { useAction, useLoaded, useTyped } from "./live.js";
import { body, code, shown, writtenOf } from "./values.js";
import { deadline } from "./words.js";

const MOST_SHOWN = 20;

export function Approvals({ context }) {
  const seen = useRef(new Map()).current;
  const list = useRef();
  const [, redraw] = useState();
  const pending = new Set(context.run.approvals.map((each) => each.id));
  for (const each of context.run.approvals) seen.set(each.id, each);

  function dismiss(id) {
    if (list.current.contains(document.activeElement)) list.current.closest("main").focus({ preventScroll: true });
    seen.delete(id);
    redraw({});
  }
  const cardOf = (approval) => h(Approval, { key: approval.id, context, approval, dismiss, isPending: pending.has(approval.id) });
  return h("div", { ref: list }, few([...seen.values()], MOST_SHOWN, "approvals", (some) => some.map(cardOf)));
}

function afterRejection({ flow }, { tool }, path) {
  if (tool) return "If you reject it, the model is told so.";
  const stepId = path?.split("/").at(-1);
  if (writtenOf(flow, stepId, "call")) return "Your function is given the answer, and decides what follows.";
  const isRequired = writtenOf(flow, stepId, "approval", "required");
  return isRequired !== undefined && (isRequired ? "A rejection ends the run." : "After a rejection the flow goes on, and can read your answer.");
}

/** One that was answered elsewhere stays, closed, only if the reader had typed into it, or the other person had. */
function Approval({ context, approval, dismiss, isPending }) {
  const { id, step, text, draft, tool, expires_at } = approval;
  const place = `${context.path}/approvals/${id}`;
  const { data } = useLoaded(id, isPending, async () => ({ ...(await get(place)), isPending }));
  const [comment, setComment] = useTyped(`${place} comment`);
  const [edited, setEdited] = useTyped(`${place} draft`, draft);
  const [isTaken, setTaken] = useState(false);
  const [acting, refused] = useAction(isPending);
  // What the reader pressed. If somebody else got in first with the other answer, the card stays to say so.
  const tried = useRef(null);
  const given = data?.answer;
  const isAllOnRecord = (!comment || comment === given?.comment) && (edited === draft || (given?.approved && edited === given.text));
  const approvedOther = given?.approved && given.text != null && given.text !== edited;
  const isOver = !isPending && (isTaken || (data?.isPending === false && isAllOnRecord && !approvedOther && (tried.current === null || tried.current === given?.approved)));
  useEffect(() => void (isOver && dismiss(id)), [isOver]);

  const answer = (action) =>
    acting(async () => {
      tried.current = action === "approve";
      const correction = action === "approve" && edited !== draft ? { text: edited } : {};
      await post(`${context.path}/${action}`, { request: id, comment: comment || null, by: "web", ...correction }).finally(context.refresh);
      // After a rejection, an edit is stored nowhere else, so its card stays until it is dismissed.
      setTaken(action === "approve" || edited === draft);
    });
  const button = (label, action, kind) => h("button", { key: action, class: kind, disabled: isTaken, onclick: answer(action) }, label);
  const notice = !isPending && [
    given ? answerInWords(given) : "This question is no longer open",
    given?.comment ? `: “${given.comment}”. ` : ". ",
    !isAllOnRecord && "What you typed is still here.",
  ];
  const about = [
    notice && approvedOther && [h("h3", {}, "The text that was approved"), body(given.text)],
    draft !== null && field("The draft, which you may correct", h("textarea", { rows: 8, value: edited, oninput: ({ target }) => setEdited(target.value) })),
    ...approval.about.map((each) => [h("h3", {}, each.step), shown(each.value)]),
  ];
  return !isOver && h(
    "section",
    { class: `card approval ${notice ? "closed" : ""}` },
    h("h2", {}, notice ? "Approval at " : "Approval needed at ", h("code", {}, data?.path ?? step)),
    h("div", { class: draft !== null || approval.about.length ? "columns" : "" },
      h("div", {},
        tool ? [h("h3", {}, "The model wants to call ", h("code", {}, tool)), shown(approval.arguments, code)] : body(text),
        !notice && h("p", { class: "muted" }, afterRejection(context, approval, data?.path)),
        expires_at && !notice && h("p", { class: "muted" }, "It counts as rejected if there is no answer by ", deadline(expires_at), ".")),
      h("div", { class: "about" }, about)),
    notice && h("p", { class: "notice", role: "alert" }, notice),
    h("div", { class: "row" },
      field("Comment, if any", h("input", { value: comment, oninput: ({ target }) => setComment(target.value) })),
      notice ? h("button", { key: "dismiss", onclick: () => dismiss(id) }, "Dismiss") : [button("Approve", "approve", "primary"), button("Reject", "reject")]),
    refused,
  );
}
