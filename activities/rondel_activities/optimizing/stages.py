"""The stages of an `optimize` that are not the user's steps."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault
from rondel_activities.optimizing.scoring import read_sample
from rondel_activities.repository.rules import forbidden_changes
from rondel_activities.repository.stages import Stages, commit_message, left_out
from rondel_core.flow.model import Optimize, OptimizeStep
from rondel_core.languages.expressions import evaluate
from rondel_core.messages.codec import to_data
from rondel_core.messages.refs import NewValues, Ref
from rondel_core.messages.tasks import StageTask
from rondel_core.redaction import redact_content
from rondel_core.text import as_text, encodable, excerpt, printable
from rondel_repositories.checkouts import Checkout
from rondel_repositories.mirroring import remove

_TRIES_TOLD = 10
_SUMMARY_LENGTH = 400
_REASON_LENGTH = 1500
_PATCH_LENGTH = 800
_RULES = {"only", "protect", "require", "minimize", "maximize"}


class OptimizeStages(Stages):
    @staticmethod
    def request_of(task: StageTask, run: StoredRun) -> Any:
        rules = _loop_of(task, run).model_dump(
            include={"repo", "start", "link"} if task.stage == "start" else _RULES
        )
        # `failed_steps` is left out, because it follows from the earlier results.
        return [rules, task.names, {name: ref for name, ref in task.given.items() if name != "failed_steps"}]

    @property
    def _loop(self) -> Optimize:
        return _loop_of(self._task, self._run)

    def _loop_of_clone(self) -> str:
        return self._task.loop if self._loop.repo else ""

    def start(self) -> dict[str, Ref]:
        if self._loop.start is not None:
            value = evaluate(self._loop.start, self._names)
            found = {"value": self.new.add_checked(value, "`start`"), "identity": _identity_of(value)}
            return found | {"commit": None, "checkout": None}
        checkout = (
            self._take_start() if self._loop.repo else replace(self._checkout, start=self._given["parent"])
        )
        found = {"value": None, "identity": _identity_of(self._clone.tree_of(checkout.start))}
        return found | {"commit": self.new.add(checkout.start), "checkout": self.new.add(to_data(checkout))}

    def commit(self) -> dict[str, Ref]:
        value, parent, files = (self._given[name] for name in ("value", "parent", "files"))
        value, crash = _as_proposed(value)
        described: dict[str, Any] = {"summary": printable(excerpt(as_text(value), _SUMMARY_LENGTH))}
        commit = reason = None
        if parent is None:
            content, reason = value, None if as_text(value).strip() else "It gave no text."
            described["draft"] = self.new.add(value)
        else:
            content = self._clone.tree_of(files or parent)
            if self._clone.changed(parent, content):
                name = f"Try {self._task.iteration}.{self._given['candidate']} of the run {self._task.run}"
                commit = self._clone.commit(
                    content, parent, commit_message(described["summary"], described["summary"], name)
                )
                patch = redact_content(encodable(self._clone.patch(parent, content, 0)))[: 4 * _PATCH_LENGTH]
                lines = (
                    line for line in patch.splitlines() if not line.startswith(("diff ", "index ", "--- "))
                )
                described["changes"] = "\n".join(lines)[:_PATCH_LENGTH]
                _, broken = forbidden_changes(
                    self._clone, self._rules, self._checkout.prefix, parent, content
                )
                reason = broken and f"It {broken} It was not measured."
        found = {"commit": commit, "described": described, "reason": crash or reason}
        found |= {} if value is self._given["value"] else {"value": value}
        return {"identity": _identity_of(content)} | {
            name: self.new.add_checked(part, name) for name, part in found.items()
        }

    def score(self) -> dict[str, Ref]:
        failure = " ".join(self._given["failure"] or ()) or None
        sample = read_sample(self._loop, self._names, failure, self._given["failed_steps"])
        if self._task.iteration == 0 and sample.reason and not sample.require_was_false:
            hint = left_out(self._checkout) if self._given["checkout"] else ""
            fix = "The start is recorded as it was, so after a change to it or to the flow, start a new run."
            message = f"The start cannot be measured, so no try was made. {sample.reason}\n{f'{hint} {fix}'.strip()}"
            raise Fault(message, "START_NOT_MEASURED", "never")
        return {"score": sample.score, "reason": self.new.add_checked(sample.reason, "The reason")}

    def keep(self) -> dict[str, Ref]:
        told, best, branch = list(self._given["told"]), self._given["best"], None
        for made in self._given["tries"]:
            record = {"iteration": self._task.iteration, "summary": "", **made, **(made["described"] or {})}
            record["reason"] = " ".join(made["reason"])[:_REASON_LENGTH] or None
            public = {
                name: record[name]
                for name in ("iteration", "candidate", "summary", "score", "kept", "reason")
            }
            told.append(public | ({"changes": record["changes"]} if "changes" in record else {}))
            private = {
                "commit": made["commit"],
                "draft": record.get("draft"),
                "samples": made.get("samples", []),
            }
            self.events.append(("try_ended", self._task.loop, public | private))
        if best:
            gain = {name: best[name] for name in ("score", "start_score", "improved", "meets_require")}
            if best["commit"]:
                gain |= self._publish(best["commit"])
                branch = gain.get("branch")
            elif not best["improved"]:
                gain["draft"] = self.new.add(best["value"])
            self.events.append(("best_changed", self._task.loop, gain | {"iteration": self._task.iteration}))
        return {
            "told": self.new.add(told[-_TRIES_TOLD:]),
            "branch": self.new.add_checked(branch, "The branch"),
        }

    def close(self) -> dict[str, Ref]:
        remove(self._clone.copies)
        return {}

    def _publish(self, commit: str) -> dict[str, Any]:
        """Put a kept try on the branch, unless a loop around this one may still drop it."""
        checkout = self._checkout
        changes = self._changes_up_to(checkout, commit)
        if self._loop.repo:
            return changes | {"repo": checkout.top, "branch": self._clone.publish(checkout, commit)}
        flows = self._given["flows_checkout"]
        if flows and commit != checkout.start:
            return changes | {"branch": self._move_flows_branch(Checkout(**flows), commit)}
        return changes


def _loop_of(task: StageTask, run: StoredRun) -> Optimize:
    step = run.step(task.node)
    assert isinstance(step, OptimizeStep)
    return step.optimize


def _as_proposed(value: Any) -> tuple[Any, str | None]:
    """The value that `propose` gave, and the reason why the try failed, if it did.

    If the last step was a command, the value is its standard output, and a non-zero exit fails the try.
    """
    if not isinstance(value, dict) or value.keys() - {"truncated"} != {"ok", "exit_code", "stdout", "stderr"}:
        return value, None
    said = (value["stderr"] or value["stdout"]).strip()[-_PATCH_LENGTH:]
    crash = f"Its command exited with status {value['exit_code']}. {said}".strip()
    return value["stdout"].rstrip("\n"), None if value["ok"] else crash


def _identity_of(content: Any) -> str:
    return NewValues().add(as_text(content).strip())
