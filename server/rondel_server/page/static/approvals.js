// Questions for a person, each beside what it is about.

import { get, post } from "./api.js";
import { answerInWords } from "./entries.js";
import { field, h, useEffect, useRef, useState } from "./dom.js";
import { useAction, useLoaded } from "./live.js";
import { body, code, findPart, shown } from "./values.js";
import { deadline } from "./words.js";

const MOST_SHOWN = 20;
// A question that has just taken another's place cannot have been read yet.
const MILLISECONDS_TO_NOTICE = 1500;

/** State that outlasts a reload, and a visit to another view. */
function useTyped(key, initial) {
  const [text, setText] = useState(() => sessionStorage.getItem(key) ?? initial);
  return [text, (typed) => (setText(typed), sessionStorage.setItem(key, typed))];
}

export function Approvals({ context }) {
  const [seen, [, redraw]] = [useRef(new Map()), useState()];
  const [[heldSince, hold], list] = [useState(null), useRef()];
  const pending = context.run.approvals.slice(0, MOST_SHOWN);
  const hadAny = useRef(false);
  for (const each of pending) if (!seen.current.has(each.id)) seen.current.set(each.id, each);

  const ids = pending.map((each) => each.id).join();
  const lastIds = useRef(ids);
  if (ids !== lastIds.current && hadAny.current) hold(Date.now());
  [lastIds.current, hadAny.current] = [ids, hadAny.current || pending.length > 0];
  useEffect(() => {
    const timer = setTimeout(() => hold(null), MILLISECONDS_TO_NOTICE);
    return () => clearTimeout(timer);
  }, [heldSince]);

  function dismiss(id) {
    if (list.current.contains(document.activeElement)) list.current.closest("main").focus({ preventScroll: true });
    seen.current.delete(id);
    redraw({});
  }
  const cards = [...seen.current.values()].map((approval) =>
    h(Approval, { key: approval.id, context, approval, dismiss, isHeld: heldSince !== null, isPending: context.run.approvals.some((each) => each.id === approval.id) }));
  return h("div", { ref: list }, cards);
}

function Approval({ context, approval, dismiss, isHeld, isPending }) {
  const { id, step, text, draft, tool, expires_at } = approval;
  const { data } = useLoaded(id, isPending, () => get(`${context.path}/approvals/${id}`));
  const place = `${context.path}/approvals/${id}`;
  const [[comment, setComment], [edited, setEdited]] = [useTyped(`${place} comment`, ""), useTyped(`${place} draft`, draft)];
  const [isTaken, setTaken] = useState(false);
  const [acting, refused] = useAction();
  useEffect(() => void (isTaken && !isPending && dismiss(id)), [isTaken, isPending]);

  const isClosed = !isPending || isTaken;
  const answer = (action) =>
    acting(async () => {
      if (isHeld || isClosed) return;
      const correction = action === "approve" && edited !== draft ? { text: edited } : {};
      await post(`${context.path}/${action}`, { request: id, comment: comment || null, by: "web", ...correction }).finally(context.refresh);
      // After a rejection, an edit is stored nowhere else, so its card stays until it is dismissed.
      setTaken(action === "approve" || edited === draft);
    });
  const button = (label, action, kind) => h("button", { class: kind, "aria-disabled": isHeld || isClosed, onclick: answer(action) }, label);
  const written = findPart(useLoaded(context.path, null, () => get(`${context.path}/flow`)).data, (part) => part.id === data?.path.split("/").at(-1) && part.approval);
  const rejection = tool ? "If you reject it, the model is told so." : written && (written.required ? "A rejection ends the run." : "After a rejection the flow goes on, and can read your answer.");
  const given = data?.answer;
  const notice = !isPending && !isTaken && [
    given ? answerInWords(given) : "This question is no longer open", given?.comment ? `: “${given.comment}”. ` : ". ",
    (comment || edited !== draft) && !refused && "What you typed is still here.",
  ];
  const about = [
    notice && given?.approved && given.text != null && given.text !== edited && [h("h3", {}, "The text that was approved"), body(given.text)],
    draft !== null && field("The draft, which you may correct", h("textarea", { rows: 8, value: edited, oninput: ({ target }) => setEdited(target.value) })),
    ...approval.about.map((each) => [h("h3", {}, each.step), shown(each.value)]),
  ];
  return h(
    "section",
    { class: `card approval ${notice ? "closed" : ""}` },
    h("h2", {}, notice ? "Approval at " : "Approval needed at ", h("code", {}, data?.path ?? step)),
    h("div", { class: draft !== null || approval.about.length ? "columns" : "" },
      h("div", {},
        tool ? [h("h3", {}, "The model wants to call ", h("code", {}, tool)), shown(approval.arguments, code)] : body(text),
        !notice && rejection && h("p", { class: "muted" }, rejection),
        expires_at && !notice && h("p", { class: "muted" }, "It counts as rejected if there is no answer by ", deadline(expires_at), ".")),
      h("div", { class: "about" }, about)),
    notice && h("p", { class: "notice", role: "alert" }, notice),
    h("div", { class: "row" },
      field("Comment, if any", h("input", { value: comment, oninput: ({ target }) => setComment(target.value) })),
      notice ? h("button", { key: "dismiss", onclick: () => dismiss(id) }, "Dismiss") : [button("Approve", "approve", "primary"), button("Reject", "reject")]),
    refused,
  );
}
