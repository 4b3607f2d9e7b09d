"""The stages of an `optimize` that are not the user's steps."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rondel_activities.execution import claiming
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.in_flight import Work
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault
from rondel_activities.optimizing.scoring import read_sample
from rondel_core.flow.model import Optimize, OptimizeStep
from rondel_core.languages.expressions import evaluate
from rondel_core.messages.codec import to_data
from rondel_core.messages.refs import NewValues, Ref
from rondel_core.messages.results import FunctionResult, NoResult
from rondel_core.messages.tasks import StageTask
from rondel_core.optimizing.paths import configures_tests
from rondel_core.redaction import redact_content
from rondel_core.text import as_text, encodable, excerpt, printable
from rondel_repositories.checkouts import Checkout, read_checkout
from rondel_repositories.clones import Clone, remove
from rondel_repositories.git import pathspecs
from rondel_store.db.transaction import Transaction
from rondel_store.runs import events, runs
from rondel_store.runs.values import Values

_TRIES_TOLD = 10
_SUMMARY_LENGTH = 400
_REASON_LENGTH = 1500
_PATCH_LENGTH = 800
_FILES_LISTED = 50
_RULES = {"only", "protect", "require", "minimize", "maximize"}


async def run_stage(context: WorkerContext, task: StageTask, _: Work) -> FunctionResult | NoResult:
    run = await context.run_of(task)
    step = run.step(task.node)
    assert isinstance(step, OptimizeStep)
    rules = step.optimize.model_dump(include={"repo", "start", "link"} if task.stage == "start" else _RULES)
    # `failed_steps` is left out of the request's hash, because it follows from the earlier results.
    given = {name: ref for name, ref in task.given.items() if name != "failed_steps"}
    request_key = NewValues().add([rules, task.names, given])
    if known := await context.writer.write(
        task.run, lambda tx: claiming.known_result(tx, context, task, request_key)
    ):
        return known
    try:
        stages = await context.read(
            task, lambda _, stored: _Stages(context, task, run, step.optimize, stored)
        )
        do: Callable[[], dict[str, Ref]] = getattr(stages, task.stage)
        result = FunctionResult(variables=await asyncio.to_thread(do))
    except Exception as error:
        return await claiming.fail_unclaimed(context, task, step.label, error)

    def conclude(tx: Transaction) -> FunctionResult | NoResult:
        if halt := context.admit(tx, task):
            return halt
        ended = claiming.record(tx, task, result, stages.new, request_key)
        for kind, data in stages.events if ended is result else ():
            events.add(tx, task.run, kind, step.label, task.loop, **data)
        return ended

    return await context.writer.write(task.run, conclude)


class _Stages:
    """The stages of an `optimize`, one public method each. Each returns its results as references."""

    def __init__(
        self, context: WorkerContext, task: StageTask, run: StoredRun, loop: Optimize, stored: Values
    ) -> None:
        self._task, self._run, self._loop = task, run, loop
        self._names, self._given = run.variables(stored, task.names), stored.resolve(task.given)
        home, original = context.settings.home, context.run_row(stored.tx, task).forked_from
        self._clone = Clone(home, task.run, task.stamp, task.loop)
        row = runs.get(stored.tx, original) if original else None
        self._originals_clone = row and Clone(home, row.id, row.stamp, task.loop)
        self._folder = run.folder(loop.repo, self._names) if task.stage == "start" else None
        self.new = NewValues()
        self.events: list[tuple[str, dict[str, Any]]] = []

    @property
    def _checkout(self) -> Checkout:
        return Checkout(**self._given["checkout"])

    def start(self) -> dict[str, Ref]:
        if self._loop.start is not None:
            value = evaluate(self._loop.start, self._names)
            found = {"value": self.new.add_checked(value, "`start`"), "identity": _identity_of(value)}
            return found | {"commit": None, "checkout": None}
        assert self._folder is not None
        checkout = read_checkout(self._folder, self._loop.link)
        checkout.start = self._clone.take_start(checkout)
        tree = self._clone.git("rev-parse", f"{checkout.start}^{{tree}}")
        found = {"value": None, "identity": _identity_of(tree), "commit": self.new.add(checkout.start)}
        return found | {"checkout": self.new.add(to_data(checkout))}

    def open(self) -> dict[str, Ref]:
        checkout, original = self._checkout, self._originals_clone
        if not self._clone.git_dir.is_dir():
            if not (original and original.git_dir.is_dir()):
                message = "The original's private clone is gone, so this fork has no files to go on from. Start a new run."
                raise Fault(message, "GIT_FAILED", "never")
            self._clone.inherit(original)
        notes = [_left_out(checkout)] + [
            f"`{key}`: no tracked file fits `{pattern}`."
            for key in ("only", "protect")
            for pattern in getattr(self._loop, key)
            if not checkout.git.paths("ls-files", "--", *pathspecs([pattern], checkout.prefix))
        ]
        self.events.append(("repository_opened", {"repo": checkout.top, "notes": list(filter(None, notes))}))
        return {}

    def commit(self) -> dict[str, Ref]:
        value, parent, files = (self._given[name] for name in ("value", "parent", "files"))
        value, crash = _as_proposed(value)
        described: dict[str, Any] = {"summary": printable(excerpt(as_text(value), _SUMMARY_LENGTH))}
        commit = reason = None
        if parent is None:
            content, reason = value, None if as_text(value).strip() else "It gave no text."
            described["draft"] = self.new.add(value)
        else:
            content = files or self._clone.git("rev-parse", f"{parent}^{{tree}}")
            if changed := self._clone.changed(parent, content):
                name = f"Try {self._task.iteration}.{self._given['candidate']} of the run {self._task.run}"
                commit = self._clone.commit(content, parent, _message(described["summary"], name))
                patch = redact_content(encodable(self._clone.patch(parent, content, 0)))[: 4 * _PATCH_LENGTH]
                lines = (
                    line for line in patch.splitlines() if not line.startswith(("diff ", "index ", "--- "))
                )
                described["changes"] = "\n".join(lines)[:_PATCH_LENGTH]
                reason = self._forbidden_change(parent, content, changed)
        found = {"commit": commit, "described": described, "reason": crash or reason}
        found |= {} if value is self._given["value"] else {"value": value}
        return {"identity": _identity_of(content)} | {
            name: self.new.add_checked(part, name) for name, part in found.items()
        }

    def score(self) -> dict[str, Ref]:
        failure = " ".join(self._given["failure"] or ()) or None
        sample = read_sample(self._loop, self._names, failure, self._given["failed_steps"])
        if self._task.iteration == 0 and sample.reason and not sample.require_was_false:
            hint = _left_out(self._checkout) if self._given["checkout"] else ""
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
            self.events.append(("try_ended", public | private))
        if best:
            gain = {name: best[name] for name in ("score", "start_score", "improved", "meets_require")}
            if best["commit"]:
                branch = self._clone.publish(self._checkout, best["commit"])
                gain |= self._on_the_branch(best["commit"]) | {"branch": branch}
            elif not best["improved"]:
                gain["draft"] = self.new.add(best["value"])
            self.events.append(("best_changed", gain | {"iteration": self._task.iteration}))
        return {
            "told": self.new.add(told[-_TRIES_TOLD:]),
            "branch": self.new.add_checked(branch, "The branch"),
        }

    def close(self) -> dict[str, Ref]:
        remove(self._clone.copies)
        return {}

    def _forbidden_change(self, parent: str, tree: str, changed: list[str]) -> str | None:
        only, protect, prefix = self._loop.only, self._loop.protect, self._checkout.prefix
        allowed = set(self._clone.changed(parent, tree, only, prefix) if only else changed)
        named = {Path(pattern).name for pattern in only}
        rules = {
            "`protect` forbids": self._clone.changed(parent, tree, protect, prefix) if protect else [],
            "is outside `only`": [path for path in changed if path not in allowed],
            # With `protect`, files that configure tests are protected too, unless `only` names them.
            # Otherwise a try could pass by switching the protected tests off.
            "configures tests, so `protect` covers it": [
                path
                for path in changed
                if protect and configures_tests(path) and Path(path).name not in named
            ],
        }
        for rule, paths in rules.items():
            if paths:
                return printable(f"It changed `{'`, `'.join(paths[:5])}`, which {rule}. It was not measured.")
        return None

    def _on_the_branch(self, commit: str) -> dict[str, Any]:
        checkout = self._checkout
        files = [printable(path) for path in self._clone.changed(checkout.start, commit)]
        return {
            "repo": checkout.top,
            "start_commit": checkout.start,
            "had_uncommitted_edits": checkout.start != checkout.head,
            "files_changed": len(files),
            "files": files[:_FILES_LISTED],
            "test_settings": [path for path in files if configures_tests(path)][:_FILES_LISTED],
            "clone": str(self._clone.git_dir),
        }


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


def _message(summary: str, name: str) -> str:
    subject = excerpt(summary, 72) or name
    return "\n\n".join(dict.fromkeys(filter(None, (subject, summary, name)))) + "\n"


def _left_out(checkout: Checkout) -> str:
    if not checkout.untracked:
        return ""
    names = printable(", ".join(checkout.untracked))
    return f"Untracked files are left out: {names}. If the steps need them, use `git add` or `link`."
