"""What the commands that work on a run share."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from rondel_cli.options import input_from, variables_from
from rondel_cli.output import EXIT_BAD_INPUT, EXIT_INTERRUPTED, EXIT_STATUSES, print_json
from rondel_client.display import wording
from rondel_client.display.terminal import say, show, until_reader_leaves
from rondel_client.models import RunStatus
from rondel_core.address import Address
from rondel_core.flow.queries import limits_tokens_or_time
from rondel_formats.settings_files import load_settings

if TYPE_CHECKING:
    from rondel_client.submit.new_run import NewRun
    from rondel_client.submit.preparing import RunOptions
    from rondel_worker.runner import Runner


class Foreground:
    """Starts or resumes a command's runs, prints their progress and results, and gives the exit status."""

    def __init__(
        self, json: bool, quiet: bool = False, log_level: str | None = None, log_format: str | None = None
    ) -> None:
        from rondel_cli.logs import set_up_logs
        from rondel_client.control.operations import ResumeOptions
        from rondel_worker.runner import Runner

        self.runner: Runner = Runner(load_settings())
        self.service, self.queries = self.runner.service, self.runner.service.queries
        self.json = json
        self._logs_only = set_up_logs(self.service.settings, log_level, log_format)
        self.quiet = quiet or self._logs_only
        self.run_ids: list[str] = []
        self.resuming = ResumeOptions()
        self.background: list[str] | None = None
        """With `--background`: the `--app` modules that the process there has to load."""
        self._shown_programs: set[str] = set()

    def say(self, text: str) -> None:
        if not self.quiet:
            say(text)

    def prepare(
        self,
        flow: str,
        input: str | None,
        var: list[str] | None,
        modules: list[str] | None,
        options: RunOptions,
    ) -> NewRun:
        from rondel_client.submit.binding import typed_variables
        from rondel_client.submit.preparing import repo_option

        opened = self.service.submit.open(
            Path(flow), modules or (), options.get("dialect"), repo_option(options.get("repo"))
        )
        checked = opened.checked
        variables = typed_variables(checked.flow, checked.flow.inputs | opened.variables, variables_from(var))
        new = self.service.submit.prepare(opened, input_from(input), {**options, "variables": variables})
        for warning in checked.warnings:
            if warning.code not in ("REQUIRED_INPUT", "READ_BEFORE_WRITE") or not any(
                f"--var {name}=" in warning.message for name in variables
            ):
                self.say(f"warning: {warning}")
        if input is not None and not (checked.plan.reads_input or checked.flow.open_scope):
            self.say("warning: The flow never reads `input`, so the one given has no effect.")
        return new

    async def work(self, run_id: str, *, alone: bool = True) -> None:
        from rondel_client.display.progress import showing_progress

        self.run_ids.append(run_id)
        if self.background is not None:
            from rondel_cli.launching import send_to_background

            return await send_to_background(self.service, run_id, self.background)
        prefix = "" if alone else f"{run_id} · "
        if is_program := not self.queries.has_ended(run_id) and self._is_program(run_id):
            # Let the program write to this terminal. With --json its output goes to standard error (2),
            # because standard output (1) must hold only the JSON document.
            (await self.runner.host()).lend_terminal(run_id, 2 if self.json else 1)
        shown = showing_progress(self.service, run_id, prefix=prefix, live=alone, terse=is_program)
        async with nullcontext() if self.quiet else shown:
            await self.runner.work(run_id)
        if is_program and (await self.runner.host()).has_shown_program(run_id):
            self._shown_programs.add(run_id)
        return None

    def _is_program(self, run_id: str) -> bool:
        return not self.queries.row(run_id).deleted and self.queries.submission(run_id).own_code == "program"

    def adopt(self, run_id: str) -> None:
        """Switch this process to the working folder and arguments that the run's code was started with."""
        if app := self.queries.submission(run_id).app:
            from rondel_client.submit.user_code import adopt_surroundings

            adopt_surroundings(app)

    async def run(self, new: NewRun, *, or_resume: bool = False) -> None:
        if not (is_new := await self.runner.start(new)) and or_resume:
            await self.runner.resume(new.id, self.resuming)
        self.say(f"Run {new.id} ({new.flow.name})")
        if not is_new and self.queries.has_ended(new.id):
            self.say("It had already ended, so nothing was run. This is how it ended then.")
        for warning in new.warnings:
            say(f"warning: {warning}")
        await self.work(new.id)

    async def resume(self, run_id: str, *, alone: bool = True) -> None:
        self.adopt(run_id)
        await self.runner.resume(run_id, self.resuming)
        await self.work(run_id, alone=alone)

    def preview(self, new: NewRun) -> int:
        found = self.service.submit.dry_run(new)
        for warning in found.warnings:
            self.say(f"warning: {warning}")
        print_json(found) if self.json else show(found.explanation)
        return 0

    def hand_over(self, new: NewRun) -> int:
        """Submit a run to the workers, and give the exit status."""

        async def submit() -> None:
            await self.service.submit.hand_over(new)
            self.run_ids.append(new.id)

        runs = self.run_until_done_or_signal(submit)
        for warning in new.warnings:
            say(f"warning: {warning}")
        return self.report_handed_over(runs) if runs else EXIT_INTERRUPTED

    def report_handed_over(self, runs: list[RunStatus], *, as_list: bool = False) -> int:
        if self.json:
            print_json(runs if as_list else runs[0])
        for run in runs:
            if not self.json:
                show(run.id)
            if run.waiting_for == "worker":
                self.say(run.waiting_reason or "")
            if self.background is not None and not run.ended_at:
                self.say(
                    f"It goes on in the background, and logs to {run.log}. Follow it with: rondel watch {run.id}"
                )
        unserved = any(run.waiting_for == "worker" for run in runs)
        if unserved and self.service.settings.shares_temporal_but_no_store:
            self.say(
                "Temporal is shared, but this store is not. Workers on other hosts need RONDEL_DATABASE_URL set here too."
            )
        return 0

    def run_until_done_or_signal(self, work: Callable[[], Awaitable[object]]) -> list[RunStatus]:
        from rondel_cli.signals import run_with

        run_with(self.runner, work)
        return [self.queries.status(run_id) for run_id in self.run_ids]

    def finish(self, runs: list[RunStatus], *, needs_whole_output: bool = False) -> int:
        """Print one run's result, and give the exit status."""
        if not runs:
            say("Interrupted before anything was started.")
            return EXIT_INTERRUPTED
        run = runs[0]
        if self.background is not None:
            self.report_handed_over(runs)
            return self.conclude(run) if run.ended_at else 0
        is_due = bool(run.ended_at) and run.id not in self._shown_programs
        printed = self.queries.program_output(run.id) if is_due and run.program else None
        with until_reader_leaves():
            if self.json:
                print_json(run)
            elif printed is not None:
                sys.stdout.buffer.write(printed)
                sys.stdout.flush()
            elif is_due and run.output is not None:
                show(wording.readable(run.output))
        if needs_whole_output and is_due and printed is None and run.verdict == "done":
            say("error: The program's output was not kept whole, so it cannot be given again.")
            say(f"To run it again, with its calls replayed: rondel fork {run.id}")
            return EXIT_BAD_INPUT
        return self.conclude(run)

    def conclude(self, run: RunStatus) -> int:
        if run.ended_at is None:
            say(f"Interrupted. Nothing recorded is lost. Go on with: rondel resume {run.id}")
            return EXIT_INTERRUPTED
        for line in wording.closing_lines(run):
            self.say(line)
        for loop in run.loops:
            if loop.note and not Address(loop.path).is_in_loop:
                self.say(loop.note)
            if loop.items and (projected := loop.items.projected_usd) is not None:
                low, high = loop.items.projected_low_usd, loop.items.projected_high_usd
                whole = (
                    f"All {loop.items.available:,} items would cost about {wording.rough_dollars(projected)}"
                )
                if low is not None and high is not None:
                    whole += f", and {wording.rough_dollars(low)} to {wording.rough_dollars(high)} if these are typical"
                self.say(f"{whole}. To do the rest, reusing these: rondel fork {run.id}")
        for line in wording.unsent_steers(run):
            self.say(f"The steer {line}")
        if self.queries.notifications_owed(run.id):
            self.say(
                f"A notification is not delivered yet. A worker keeps trying, and `rondel resume {run.id}` tries once more."
            )
        if run.stop_reason == "budget":
            flag = "--loop-max" if self.queries.stopped_by_loop_budget(run.id) else "--max"
            self.say(f"To go on with a new budget: rondel fork {run.id} {flag}-usd N (or {flag}-calls N)")
            if limits_tokens_or_time(self.queries.submitted(run.id)[0]):
                self.say("A limit on tokens or time is in the flow: edit that, and fork with --flow FILE.")
        if run.error and not self._logs_only:
            say(f"error: {wording.error_line(run)}")
            if (
                run.error.code != "START_NOT_MEASURED" and "--compact" not in run.error.message
            ):  # Those two errors say in their own messages how to go on.
                say(f"Once that is fixed, go on with: rondel resume {run.id}")
            if run.error.code in ("COMMAND_FAILED", "FUNCTION_FAILED") and run.program and run.program.calls:
                say("Its replies are replayed then. If the last one was at fault, add: --drop-last 1")
        code = (
            run.program.exit_code
            if run.program and run.error and run.error.code == "COMMAND_FAILED"
            else None
        )
        if code and self._is_program(run.id):
            # A negative code means death by a signal, which shells report as 128 plus the signal's number.
            return code if code > 0 else 128 - code
        assert run.verdict is not None
        return EXIT_STATUSES[run.verdict]
