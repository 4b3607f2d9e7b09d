"""The stages of an `optimize` that are not the user's steps."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rondel_activities.builtin.command_value import exit_code_of
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault
from rondel_activities.optimizing.confirming import why_not_confirmed
from rondel_activities.optimizing.describing import (
    CHANGES_LENGTH,
    changes_in_patch,
    changes_in_text,
    summary_of,
)
from rondel_activities.optimizing.scoring import read_sample
from rondel_activities.repository.rules import forbidden_changes, scripts_of_measure
from rondel_activities.repository.stages import Stages, commit_message, left_out
from rondel_core.address import Address
from rondel_core.errors import InputError
from rondel_core.flow.model import Optimize, OptimizeStep
from rondel_core.languages.expressions import evaluate
from rondel_core.messages.codec import to_data
from rondel_core.messages.refs import SEQUENCE, NewValues, Ref, word
from rondel_core.messages.tasks import StageTask
from rondel_core.optimizing.cases import split_cases
from rondel_core.optimizing.doubts import doubt_in_changes, doubt_in_freedom, doubt_in_size
from rondel_core.optimizing.keeping import Goal
from rondel_core.optimizing.paths import part_at
from rondel_core.optimizing.reserves import Cost
from rondel_core.optimizing.scripts import belongs_to_a_check
from rondel_core.planning.lists import list_from
from rondel_core.planning.optimize import measures_with
from rondel_core.text import as_text, excerpt, printable
from rondel_repositories.checkouts import Checkout
from rondel_repositories.mirroring import remove
from rondel_store.billing import ledger
from rondel_store.runs.values import Values

_TRIES_TOLD = 10
_REASON_LENGTH = 1500
_MOST_FILES_PROBED = 50
_RULES = {"only", "protect", "require", "minimize", "maximize"}
_FOLLOW_FROM_THE_REST = ("failed_steps", "before", "case", "probed")
# No language can parse this.
_SPOILED = "Rondel spoiled this file on purpose"
_SPOILED_FILE = f")]}}> {_SPOILED}, to see whether it is measured. '\"\n".encode()


class OptimizeStages(Stages):
    def __init__(self, context: WorkerContext, task: StageTask, run: StoredRun, stored: Values) -> None:
        super().__init__(context, task, run, stored)
        self._cost = ledger.cost_under(stored.tx, task.run, task.path) if task.stage == "score" else Cost()
        self._from_files = {key: list(stored.items(items)) for key, items in _files_of(task, run).items()}

    @staticmethod
    def request_of(task: StageTask, run: StoredRun) -> Any:
        deciding = {"repo", "start", "link", "cases", "held_out"} if task.stage == "start" else _RULES
        rules = _loop_of(task, run).model_dump(include=deciding)
        given = {name: ref for name, ref in task.given.items() if name not in _FOLLOW_FROM_THE_REST}
        rules |= {"fields": fields} if task.stage == "start" and (fields := _case_fields(task, run)) else {}
        return [rules, task.names, given, *_files_of(task, run).values()]

    @property
    def _loop(self) -> Optimize:
        return _loop_of(self._task, self._run)

    def _loop_of_clone(self) -> str:
        return self._task.loop if self._loop.repo else ""

    def start(self) -> dict[str, Ref]:
        found = self._split_cases() if self._loop.cases else {}
        if self._loop.start is not None:
            value = evaluate(self._loop.start, self._names)
            found |= {"value": self.new.add_checked(value, "`start`"), "identity": _identity_of(value)}
            return found | {"commit": None, "checkout": None}
        checkout = (
            self._take_start() if self._loop.repo else replace(self._checkout, start=self._given["parent"])
        )
        found |= {"value": None, "identity": _identity_of(self._clone.tree_of(checkout.start))}
        return found | {"commit": self.new.add(checkout.start), "checkout": self.new.add(to_data(checkout))}

    def _split_cases(self) -> dict[str, Ref]:
        given: dict[str, Any] = {"held_out": self._loop.held_out} | self._from_files
        for key, source in self._loop.case_sources.items():
            given |= {} if source.over is None else {key: list_from(source.over, self._names, key)}
        try:
            split = split_cases(**given, fields=_case_fields(self._task, self._run))
        except InputError as error:
            raise Fault(error.message, error.code, "never") from None
        self.warnings += split.notes
        sides = {"tuning": split.tuning, "held_out": split.held_out}
        return {
            side: dict(zip(("key", "count"), self.new.add_items(cases), strict=True))
            for side, cases in sides.items()
        }

    def commit(self) -> dict[str, Ref]:
        value, parent, files = (self._given[name] for name in ("value", "parent", "files"))
        value, crash = _as_proposed(value)
        text, before = as_text(value), as_text(self._given["before"]) if parent is None else ""
        described: dict[str, Any] = {"summary": summary_of(text, before)}
        commit, reason, changed = None, None, []
        if parent is None:
            content, reason = value, None if text.strip() else "It gave no text."
            described |= {"draft": self.new.add(value), "changes": changes_in_text(before, text)}
        elif changed := self._clone.changed(parent, content := self._clone.tree_of(files or parent)):
            name = f"Try {self._task.iteration}.{self._given['candidate']} of the run {self._task.run}"
            commit = self._clone.commit(
                content, parent, commit_message(described["summary"], described["summary"], name)
            )
            patch, names = self._clone.patch(parent, content, 0), list(map(printable, changed))
            scripts, doubt = scripts_of_measure(self._loop), doubt_in_changes(patch, names)
            if not (self._rules.only or self._rules.protect):
                scripts |= set(filter(belongs_to_a_check, changed))
                if self._loop.objective is not None and not self._loop.confirm:
                    doubt = doubt or doubt_in_freedom(names)
            described |= {"changes": changes_in_patch(patch), "doubt": doubt}
            _, broken = forbidden_changes(
                self._clone, self._rules, self._checkout.prefix, parent, content, scripts
            )
            reason = broken and f"It {broken} It was not measured."
        found = {"commit": commit, "described": described, "reason": crash or reason}
        found |= {} if value is self._given["value"] else {"value": value}
        digests = [word(_identity_of(printable(path))[:8]) for path in changed[:_MOST_FILES_PROBED]]
        stored = {name: self.new.add_checked(part, name) for name, part in found.items()}
        return stored | {"identity": _identity_of(content), "changed": [SEQUENCE, digests]}

    def score(self) -> dict[str, Ref]:
        failure, probed = " ".join(self._given["failure"] or ()) or None, self._given["probed"] or {}
        sample = read_sample(self._loop, self._names, failure, self._given["failed_steps"])
        reason = sample.reason
        if reason and self._loop.cases:
            reason = f"On the case {excerpt(as_text(self._given['case']), 120)}: {reason}"
        elif reason and self._task.iteration == 0 and not sample.require_was_false:
            raise self._start_not_measured(reason)
        return {
            "score": None if sample.score is None else float(sample.score),
            "is_boolean": isinstance(sample.score, bool),
            "reason": self.new.add_checked(reason, "The reason"),
            "only_lacks_score": sample.only_lacks_score,
            "has_failed_step": bool(probed and (failure or self._given["failed_steps"]))
            or any(exit_code_of(value) or _SPOILED in as_text(value) for value in probed.values()),
            "cost": vars(self._cost),
        }

    def _start_not_measured(self, reason: str) -> Fault:
        hint = left_out(self._checkout) if self._given["checkout"] else ""
        if self._task.path.step_id != part_at(Address(), "sample"):
            hint = "It was measured once before. Make `measure` safe to repeat, or set `samples: 1`."
        fix = "The start is recorded as it was, so after a change to it or to the flow, start a new run."
        message = f"The start cannot be measured, so no try was made. {reason}\n{f'{hint} {fix}'.strip()}"
        return Fault(message, "START_NOT_MEASURED", "never")

    def spoil(self) -> dict[str, Ref]:
        commit, parent = self._given["commit"], self._given["parent"]
        tree = self._clone.tree_of(commit)
        for path in self._clone.changed(parent, commit)[:_MOST_FILES_PROBED]:
            tree = self._clone.with_file(tree, path, _SPOILED_FILE)
        return {"commit": self.new.add(self._clone.commit(tree, commit, _SPOILED))}

    def confirm(self) -> dict[str, Ref]:
        failure = " ".join(self._given["failure"] or ()) or None
        reason = why_not_confirmed(
            self._loop.confirm[-1], self._given["value"], failure, has_run=self._given["has_run"]
        )
        return {"reason": self.new.add_checked(reason, "The reason")}

    def keep(self) -> dict[str, Ref]:
        told, best, branch = list(self._given["told"]), self._given["best"], None
        for made in self._given["tries"]:
            record = {"iteration": self._task.iteration, "summary": "", **made, **(made["described"] or {})}
            record["reason"] = " ".join(made["reason"])[:_REASON_LENGTH] or None
            public = {
                name: record[name]
                for name in ("iteration", "candidate", "summary", "score", "kept", "reason")
            }
            public |= {name: record[name] for name in ("changes", "cases") if record.get(name)}
            told.append(public)
            private = {name: record.get(name) for name in ("commit", "draft", "samples")}
            if made["withheld"]:
                private["reason"] = f"{record['reason']}\n{made['withheld']}"[:_REASON_LENGTH]
            if made["kept"]:
                private["suspect"] = record.get("doubt") or (
                    None if best["suspect"] else self._doubt_in_size(best)
                )
                best = best | {"suspect": best["suspect"] or private["suspect"]}
            self.events.append(("try_ended", self._task.loop, public | private))
        if best:
            gain = {name: part for name, part in best.items() if name not in ("value", "commit")}
            if best["commit"]:
                gain |= self._publish(best["commit"])
                branch = gain.get("branch")
            elif not best["iteration"]:
                gain["draft"] = self.new.add(best["value"])
            self.events.append(("best_changed", self._task.loop, gain))
        return {
            "told": self.new.add(told[-_TRIES_TOLD:]),
            "branch": self.new.add_checked(branch, "The branch"),
            "suspect": self.new.add_checked(best and best["suspect"], "The doubt"),
        }

    def claim(self) -> dict[str, Ref]:
        gain = self._given["gain"]
        gain = gain | {"suspect": gain["suspect"] or self._doubt_in_size(gain)}
        self.events.append(("gain_checked", self._task.loop, gain))
        return {"suspect": self.new.add_checked(gain["suspect"], "The doubt")}

    def _doubt_in_size(self, gain: dict[str, Any]) -> str | None:
        loop = self._loop
        # A text cannot tamper with an expression, or with the cases that it is tried on.
        is_out_of_reach = loop.start is not None and (loop.cases or measures_with(loop) == "expressions")
        if loop.confirm or is_out_of_reach or not gain["start_met_require"]:
            return None
        return doubt_in_size(Goal(loop.minimize is not None), gain["score"], gain["start_score"])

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


def _case_fields(task: StageTask, run: StoredRun) -> list[str]:
    options = run.node(task.node).loop.optimize
    return options.case_fields if options else []


def _files_of(task: StageTask, run: StoredRun) -> dict[str, str]:
    """For the `start` stage: the keys of the cases that were read at submission, by the flow's key for them."""
    places = {"cases": str(task.node), "held_out": f"{task.node}.held_out"} if task.stage == "start" else {}
    return {
        key: run.submission.files[place][0] for key, place in places.items() if place in run.submission.files
    }


def _as_proposed(value: Any) -> tuple[Any, str | None]:
    """The value that `propose` gave, and the reason why the try failed, if it did.

    If the last step was a command, the value is its standard output, and a non-zero exit fails the try.
    """
    if not isinstance(value, dict) or value.keys() - {"truncated", "seconds", "cpu_seconds"} != {
        "ok",
        "exit_code",
        "stdout",
        "stderr",
    }:
        return value, None
    said = (value["stderr"] or value["stdout"]).strip()[-CHANGES_LENGTH:]
    crash = f"Its command exited with status {value['exit_code']}. {said}".strip()
    return value["stdout"].rstrip("\n"), None if value["ok"] else crash


def _identity_of(content: Any) -> str:
    return NewValues().add(as_text(content).strip())
