"""The stages of a flow with `repo`: taking its start, and making its commits."""

from __future__ import annotations

import re
from typing import Any

from rondel_activities.builtin.command_value import COULD_NOT_RUN, end_of
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault
from rondel_activities.repository.stages import Stages, commit_message, left_out
from rondel_activities.repository.workbench import FLOWS_COPY, WorkFiles, commands_in
from rondel_core.address import Address
from rondel_core.functions import idempotency_key_for
from rondel_core.messages import refs
from rondel_core.messages.codec import to_data
from rondel_core.messages.refs import Ref
from rondel_core.messages.tasks import StageTask
from rondel_core.text import as_text, excerpt, printable
from rondel_formats.plans import read_plan, ticked
from rondel_store.runs import events
from rondel_store.runs.values import Values

_SUMMARY_LENGTH = 400
_OUTPUT_SHOWN = 1200
_NO_SUCH_CHECK = re.compile(
    r"python[\d.]*: (?:No module named|can't open file)|Missing script: |No rule to make target '\w+'\."
)
_A_TEST = re.compile(r"(?:^|[/._-])(?:tests?|specs?)(?:[/._-]|$)", re.IGNORECASE)
_ENDINGS = {"unchanged": "It changed nothing.", "budget": "The budget ran out."}


class FlowStages(Stages):
    def __init__(self, context: WorkerContext, task: StageTask, run: StoredRun, stored: Values) -> None:
        super().__init__(context, task, run, stored)
        self._plan = run.submission.plans.get(str(task.node))
        self._last_failure = (
            _last_failure_in(stored, task) if self._given.get("ending") not in (None, "unchanged") else None
        )
        self._tasks: dict[str, list[Any]] = {}
        for node, path in run.submission.plans.items() if task.stage == "open" else ():
            key, count = run.submission.files[node]
            self._tasks[path] = [stored.resolve([refs.ITEM, key, index]) for index in range(count)]

    @staticmethod
    def request_of(task: StageTask, run: StoredRun) -> Any:
        rules = run.flow.repo and run.flow.repo.model_dump(include={"path", "link"})
        return [rules, task.names, task.given, sorted(run.submission.plans.values())]

    def start(self) -> dict[str, Ref]:
        checkout = self._take_start()
        return {"commit": self.new.add(checkout.start), "checkout": self.new.add(to_data(checkout))}

    def open(self) -> dict[str, Ref]:
        """Also do what could fail after the first call has been paid for."""
        super().open()
        checkout, task = self._checkout, self._task
        for path, tasks in self._tasks.items():
            plan = read_plan(path, self._clone.read(checkout.start, path))
            self.warnings += filter(None, [plan.warning(path)])
            found = [each.as_item() for each in plan.tasks if each.is_open]
            if found != tasks:
                message = f"The plan {path} differs from the one in the files that this run starts from. Start a new run."
                raise Fault(message, "BAD_PLAN", "never")
        if self._rules.setup:
            files = WorkFiles(
                commands_in(self._context, self._run, self._rules, self._clone, checkout, FLOWS_COPY),
                checkout.start,
            )
            files.provide(to_change=False)
            files.set_up(idempotency_key_for(task.run, task.stamp, task.address), self.abandoned)
        return {}

    def before(self) -> dict[str, Ref]:
        """Stop if the check that was run before a plan's task could not run at all."""
        for name, value in self._given["checks"].items():
            if isinstance(value, dict) and (
                value.get("exit_code") in COULD_NOT_RUN
                or (value.get("exit_code") and _NO_SUCH_CHECK.search(value["stderr"]))
            ):
                message = (
                    f"The check `{name}` cannot run, so no task could pass: {end_of(value, _OUTPUT_SHOWN)}\n"
                    f"{left_out(self._checkout)} Mend the command, `link` or `setup`, and start a new run. If a task "
                    "is to write the program, have the check fail without it, as in `test -x ./check && ./check`."
                )
                raise Fault(message.replace("\n ", "\n"), "CHECK_CANNOT_RUN", "never", of_run=True)
        return {}

    def item(self) -> dict[str, Ref]:
        if (tree := self._edited_tree()) is None:
            return {"commit": None}
        if self._plan:
            tree = self._clone.with_file(
                tree, self._plan, ticked(self._plan, self._clone.read(tree, self._plan), self._given["item"])
            )
        name = f"{'Task' if self._plan else 'Item'} {self._task.iteration} of the run {self._task.run}"
        message = commit_message(self._title, self._summary, name)
        return {"commit": self.new.add(self._clone.commit(tree, self._given["parent"], message))}

    def rest(self) -> dict[str, Ref]:
        if (tree := self._edited_tree()) is None:
            return {"commit": None}
        message = commit_message(
            f"Changes by {printable(self._run.flow.name or 'a flow')}", "", f"From the run {self._task.run}"
        )
        return {"commit": self.new.add(self._clone.commit(tree, self._given["parent"], message))}

    def publish(self) -> dict[str, Ref]:
        given = self._given
        if given["commit"]:
            self._move_flows_branch(self._checkout, given["commit"])
        if "item" not in given:
            return {}
        rewritten = (
            self._clone.lost_lines(given["parent"], given["commit"]) if given["commit"] and self._plan else []
        )
        if tests := list(filter(_A_TEST.search, rewritten)):
            self.warnings.append(
                f"Task {self._task.iteration} changed or removed lines of tests, so read that first: "
                f"{printable(', '.join(tests[:5]))}"
            )
        has_passed = bool(given["commit"]) or (given["ending"] == "unchanged" and not self._plan)
        note = {"title": self._title, "passed": has_passed, "summary": self._summary}
        ended = note | {
            "index": self._task.iteration,
            "id": given["item"]["id"] if self._plan else None,
            "reason": None if has_passed else self._reason(),
            "check_held_before": given["held_before"],
            "commit": given["commit"],
            "compare": [given["parent"], given["commit"] or self._edited_tree() or given["parent"]],
            "clone": str(self._clone.git_dir),
        }
        self.events.append(("item_settled", self._task.path, ended))
        return {"note": self.new.add(note)}

    @property
    def _title(self) -> str:
        item = self._given["item"]
        return printable(
            excerpt(
                as_text(item.get("title") or item.get("path") or item if isinstance(item, dict) else item),
                200,
            )
        )

    @property
    def _summary(self) -> str:
        return printable(excerpt(as_text(self._given["summary"]), _SUMMARY_LENGTH))

    def _reason(self) -> str:
        given = self._given
        if said := _ENDINGS.get(given["ending"]) or given["failure"]:
            return str(said)[-2 * _OUTPUT_SHOWN :]
        unmet = {
            name: value
            for name, value in given["checks"].items()
            if not (isinstance(value, dict) and value.get("ok"))
        }
        shown = (
            f"{name}: {'it did not run to its end' if value is None else end_of(value, _OUTPUT_SHOWN // len(unmet))}"
            for name, value in unmet.items()
        )
        return "\n".join(["Its check never passed.", *shown, *filter(None, [self._last_failure])])

    def _edited_tree(self) -> str | None:
        """The current files, if they differ from the last commit's. Only Rondel ticks a plan, so edits to one are dropped."""
        parent, clone = self._given["parent"], self._clone
        tree = clone.tree_of(self._given["files"] or parent)
        for plan in set(self._run.submission.plans.values()).intersection(clone.changed(parent, tree)):
            tree = clone.with_file(tree, plan, clone.read(parent, plan))
        return None if tree == clone.tree_of(parent) else tree


def _last_failure_in(stored: Values, task: StageTask) -> str | None:
    """The last failure that the item went on past. It may be why its check never ran."""
    passed_over = reversed(events.of_type(stored.tx, task.run, "failure_passed_over"))
    last = next((each for each in passed_over if Address(each.path or "").is_within(task.path)), None)
    return f"`{last.step}` failed: {excerpt(last.data['error'], _SUMMARY_LENGTH)}" if last else None
