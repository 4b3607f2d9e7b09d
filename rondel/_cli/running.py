"""Commands that start runs, work on them, wait for them and cancel them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rondel._cli.options import (
    Apps,
    Dialect,
    FlowFile,
    Input,
    Json,
    LogFormat,
    LogLevel,
    Model,
    NewId,
    Quiet,
    RunId,
    Tags,
    Variables,
    input_from,
    load_apps,
    pairs,
    variables_from,
)
from rondel._cli.output import (
    EXIT_BAD_INPUT,
    EXIT_CANCELLED,
    EXIT_FAILED,
    EXIT_INTERRUPTED,
    EXIT_UNMET,
    print_json,
)
from rondel._display import wording
from rondel._display.terminal import say, show
from rondel._settings import load_settings
from rondel_client.models import RunStatus
from rondel_core.errors import InputError
from rondel_core.messages import UNMET

if TYPE_CHECKING:
    from rondel._session import Session
    from rondel_client.control import NewRun
    from rondel_core.submission import App

commands = typer.Typer()


class Job:
    """What the commands here share: a session, how much to say, and how to end."""

    def __init__(
        self, json: bool, quiet: bool = False, log_level: str | None = None, log_format: str | None = None
    ) -> None:
        from rondel._cli.logs import set_up_logs
        from rondel._session import Session

        self.session: Session = Session(load_settings())
        self.json = json
        self._logs_only = set_up_logs(self.session.settings, log_level, log_format)
        self.quiet = quiet or self._logs_only
        self.run_ids: list[str] = []

    def say(self, text: str) -> None:
        if not self.quiet:
            say(text)

    def prepare(
        self,
        flow: str,
        input: str | None = None,
        var: list[str] | None = None,
        tag: list[str] | None = None,
        id: str | None = None,
        model: str | None = None,
        modules: list[str] | None = None,
        dialect: str | None = None,
    ) -> NewRun:
        from rondel._flows.binding import typed_variables
        from rondel._flows.preparing import open_flow, prepare_run

        loaded, own, app = open_flow(Path(flow), modules or (), dialect)
        variables = own | typed_variables(loaded.flow.inputs | own, variables_from(var))
        new = prepare_run(
            loaded,
            self.session.settings,
            input_from(input),
            variables=variables,
            id=id,
            model=model,
            tags=pairs(tag, "--tag"),
            app=app,
        )
        for warning in loaded.warnings:
            if warning.code != "REQUIRED_INPUT":  # It has been given by now.
                self.say(f"warning: {warning}")
        if loaded.planned.reads_input != (input is not None) and not loaded.flow.open_scope:
            missing = (
                "reads `input`, but none was given"
                if input is None
                else "never reads `input`, so the one given has no effect"
            )
            self.say(f"warning: The flow {missing}.")
        return new

    async def work(self, run_id: str, *, alone: bool = True) -> None:
        from rondel._display.progress import showing_progress

        self.run_ids.append(run_id)
        prefix = "" if alone else f"{run_id} · "
        async with (
            nullcontext()
            if self.quiet
            else showing_progress(self.session.reader, run_id, prefix=prefix, live=alone)
        ):
            await self.session.work(run_id)

    def app_of(self, run_id: str) -> App | None:
        from rondel_client import control

        return control.submission_of(self.session.store, self.session.reader.row(run_id)).app

    def adopt(self, run_id: str) -> None:
        if app := self.app_of(run_id):
            from rondel._python.apps import adopt_surroundings

            adopt_surroundings(app)

    async def run(self, new: NewRun) -> None:
        run = await self.session.open(new)
        self.say(f"Run {run.id} ({run.flow})")
        await self.work(run.id)

    def carry_out(self, work: Callable[[], Awaitable[object]]) -> list[RunStatus]:
        from rondel._cli.lifecycle import run_with

        run_with(self.session, work)
        return [self.session.reader.status(run_id) for run_id in self.run_ids]

    def finish(self, runs: list[RunStatus]) -> int:
        """Print one run's result, and give the exit status."""
        if not runs:
            say("Interrupted before anything was started.")
            return EXIT_INTERRUPTED
        if self.json:
            print_json(runs[0])
        elif runs[0].ended_at and runs[0].output is not None:
            show(wording.readable(runs[0].output))
        return self.conclude(runs[0])

    def conclude(self, run: RunStatus) -> int:
        if run.ended_at is None:
            say(f"Interrupted. Nothing recorded is lost. Go on with: rondel resume {run.id}")
            return EXIT_INTERRUPTED
        self.say(wording.summary_line(run))
        if run.error and not self._logs_only:
            say(f"error: {wording.error_line(run)}\nOnce that is fixed, go on with: rondel resume {run.id}")
        if run.status != "completed":
            return EXIT_FAILED if run.status == "failed" else EXIT_CANCELLED
        return EXIT_UNMET if run.stop_reason in UNMET or (run.items and run.items.failed) else 0


@commands.command()
def demo(json: Json = False) -> None:
    """Refine a tagline until it passes, on a scripted model. Needs no key."""
    from rondel._demo import FLOW

    job = Job(json)
    job.say("The model is scripted and its prices are pretend: nothing is sent or spent. The rest is real.")
    new = job.prepare(str(FLOW))
    code = job.finish(job.carry_out(lambda: job.run(new)))
    if code == 0:
        job.say(f"Now try: rondel status {new.id}, then `transcript` and `cost` the same way.")
    raise typer.Exit(code)


@commands.command()
def run(
    flow: FlowFile,
    input: Input = None,
    var: Variables = None,
    id: NewId = None,
    model: Model = None,
    tag: Tags = None,
    dialect: Dialect = None,
    app: Apps = None,
    json: Json = False,
    quiet: Quiet = False,
    log_level: LogLevel = None,
    log_format: LogFormat = None,
) -> None:
    """Run a flow here, show its progress and print its output. Ctrl-C leaves it resumable.

    Example: rondel run examples/essay.yaml @examples/essay.md
    """
    job = Job(json, quiet, log_level, log_format)
    new = job.prepare(flow, input, var, tag, id, model, app, dialect)
    raise typer.Exit(job.finish(job.carry_out(lambda: job.run(new))))


@commands.command()
def resume(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's id, or the start of one.")
    ] = None,
    all: Annotated[bool, typer.Option("--all", help="Every unfinished run that has no worker.")] = False,
    app: Apps = None,
    json: Json = False,
    quiet: Quiet = False,
    log_level: LogLevel = None,
    log_format: LogFormat = None,
) -> None:
    """Go on with an interrupted or failed run, from its last recorded step.

    Example: rondel resume 3f2a
    """
    if all == (run is not None):
        raise InputError(
            "Give a run's id, or --all. `rondel list --status waiting` shows the runs to go on with."
        )
    job = Job(json, quiet, log_level, log_format)
    load_apps(app)
    if run is None:
        raise typer.Exit(_resume_all(job))
    run_id = job.session.reader.id_from_prefix(run)

    job.adopt(run_id)

    async def go_on() -> None:
        await job.session.revive(run_id)
        await job.work(run_id)

    raise typer.Exit(job.finish(job.carry_out(go_on)))


def _resume_all(job: Job) -> int:
    import asyncio

    stranded = [run.id for run in job.session.reader.runs(status="waiting") if run.waiting_for == "worker"]
    refused: list[str] = []
    one_at_a_time = asyncio.Lock()

    async def go_on(run_id: str) -> None:
        try:
            # Runs with code take turns, since each needs the process's folder to itself.
            async with one_at_a_time if job.app_of(run_id) else nullcontext():
                job.adopt(run_id)
                await job.work(run_id, alone=False)
        except InputError as error:
            refused.append(run_id)
            say(f"error: {run_id}: {error.message}")

    runs = job.carry_out(lambda: asyncio.gather(*map(go_on, stranded)))
    if job.json:
        print_json(runs)
    if not stranded:
        job.say("No run is waiting for a worker.")
    codes = {EXIT_BAD_INPUT if run.id in refused else job.conclude(run) for run in runs}
    return next(
        (
            code
            for code in (EXIT_INTERRUPTED, EXIT_FAILED, EXIT_BAD_INPUT, EXIT_CANCELLED, EXIT_UNMET)
            if code in codes
        ),
        0,
    )


@commands.command()
def start(
    flow: FlowFile,
    input: Input = None,
    var: Variables = None,
    id: NewId = None,
    model: Model = None,
    tag: Tags = None,
    dialect: Dialect = None,
    app: Apps = None,
    json: Json = False,
) -> None:
    """Submit a flow to the workers, print the run's id and return.

    Example: rondel start examples/plan.yaml "Move the team to a new office"
    """
    job = Job(json)
    new = job.prepare(flow, input, var, tag, id, model, app, dialect)

    async def submit() -> None:
        job.run_ids.append((await job.session.submit(new)).id)

    for started in job.carry_out(submit):
        print_json(started) if json else show(started.id)
        if started.waiting_for == "worker":
            job.say(started.waiting_reason or "")
        return
    raise typer.Exit(EXIT_INTERRUPTED)


@commands.command()
def wait(run: RunId, json: Json = False) -> None:
    """Block until a run ends, then print its output.

    Example: rondel wait 3f2a
    """
    job = Job(json)
    job.run_ids.append(job.session.reader.id_from_prefix(run))
    if reason := job.session.reader.status(job.run_ids[0]).waiting_reason:
        job.say(f"Waiting. {reason}")
    raise typer.Exit(job.finish(job.carry_out(lambda: job.session.wait(job.run_ids[0]))))
