"""The matrix's worker processes. A victim sends itself SIGKILL the nth time that it reaches a boundary."""

import dataclasses
import gc
import importlib
import itertools
import logging
import os
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import anthropic  # noqa: F401  # Loaded once, for every worker that is forked from here.
import openai  # noqa: F401
from providers.batch_desk import MODELS
from pydantic import BaseModel
from temporalio import workflow

import rondel_worker.host  # noqa: F401  # Loaded once, before the forks.
from crash import own_code
from git_repositories import with_plan
from kinds import CASES, IN_BATCHES, KINDS, OPTIMIZE, PLAN, TASKS
from rondel import Client, InputError, UnavailableError
from rondel_activities import activities
from rondel_activities.batching.apis import AnthropicBatches, OpenAiBatches
from rondel_activities.batching.books import Books
from rondel_activities.batching.tending import Tending
from rondel_activities.builtin.shell import Command
from rondel_activities.gateway.recorded_functions import RecordedFunctions
from rondel_activities.gateway.relay import Relay
from rondel_activities.gateway.waits import Waits
from rondel_activities.paid_calls.executor import Executor
from rondel_activities.protocols.completion import Completion
from rondel_client import models
from rondel_client.submit.validation import validate
from rondel_core.flow import model as flow_model
from rondel_core.flow import parts
from rondel_core.messages import codec, tasks
from rondel_core.messages import results as result_kinds
from rondel_core.messages.submission import Submission
from rondel_core.messages.workflow import WorkflowInput
from rondel_formats.settings_files import load_settings
from rondel_repositories.clones import Clone
from rondel_repositories.copies import Copy
from rondel_repositories.git import Git
from rondel_store.billing import batch_lines
from rondel_store.runs import approvals, results, sleeps, transcript
from rondel_workflows.interpreter.state import Frame
from rondel_workflows.workflow import RunWorkflow

SERVER_AWAY = 75
# What each worker would otherwise load for itself.
for each in KINDS.values():
    assert validate(each, settings=load_settings()).valid
for name in (
    "rondel_activities.http_server",
    "starlette.requests",
    "anyio._backends._asyncio",
    "uvicorn",
    "uvicorn.protocols.http.h11_impl",
    "psycopg",
    "aiohttp",
    "uvloop",
    "httpcore2",
    "markdown_it",
    "openai.resources",
    "temporalio.envconfig",
    "rondel_activities.protocols.native_transport",
    "genai_prices.data",
):
    importlib.import_module(name)
for kind in (*vars(tasks).values(), *vars(result_kinds).values(), WorkflowInput, Submission, Frame):
    if dataclasses.is_dataclass(kind):
        codec._adapter(kind)
for kind in (*vars(models).values(), *vars(flow_model).values(), *vars(parts).values()):
    if isinstance(kind, type) and issubclass(kind, BaseModel) and kind is not BaseModel:
        kind.model_rebuild()
gc.freeze()  # Or each fork would copy every page, in looking for garbage.


def _first_words(completion, chunk):
    return len(completion.content) == 1


def _continued(running, effects):
    return running._start.state is not None


# The function, when in it to die, and which of its calls count.
BOUNDARIES = {
    "before the row": (Executor, "make", "before", None),
    "row not committed": (Executor, "_admit_and_open", "after", None),
    "after the row": (Executor, "_send", "before", None),
    "mid-stream": (Completion, "add", "after", _first_words),
    "after the answer": (Executor, "_settle", "before", None),
    "answer not committed": (transcript, "add", "after", None),
    "after the commit": (activities, "with_verdict", "before", None),
    "before continue-as-new": (workflow, "continue_as_new", "before", None),
    "after continue-as-new": (RunWorkflow, "_interpret", "before", _continued),
    "before the end": (activities, "finish", "before", None),
}
IN_A_REPOSITORY = ("optimize", "plan", "exec_repo")
OWN_CODE = ("exec", "exec_repo", "durable", "campaign")
# A program's call has no verdict to work out, so its last boundary is elsewhere.
IN_THE_GATEWAY = {"after the commit": (Relay, "finish", "before", None)}
IN_A_CAMPAIGN = {
    "question not committed": (approvals, "request", "after", None),
    "waiting for the answer": (
        Waits,
        "_waiting",
        "before",
        lambda _, record: "sleep" not in record.slot.digest,
    ),
    "answer not noted": (approvals, "mark_heard", "after", None),
    "sleep not committed": (sleeps, "begin", "after", None),
    "asleep": (Waits, "_rest", "before", lambda _, record, *more: "sleep" in record.slot.digest),
    "effect not begun": (RecordedFunctions, "begin", "before", None),
}


def _is_git(command):
    return lambda _, *arguments: arguments[0] == command


def _is_measure(command, _):
    return command.step.id in ("bench", "tests", "program")


# An `optimize` with three candidates, and a plan, reach each of these but the last at least three times.
AROUND_FILES = {
    "half a copy": (Git, "__call__", "after", _is_git("read-tree")),
    "edit not stored": (Copy, "snapshot", "before", None),
    "edit not recorded": (Copy, "snapshot", "after", None),
    "half a commit": (Git, "__call__", "after", _is_git("commit-tree")),
    "commit not recorded": (Clone, "commit", "after", None),
    "measure not recorded": (Command, "run", "after", _is_measure),
    "before the branch": (Clone, "publish", "before", None),
    "branch not recorded": (Clone, "publish", "after", None),
    "half a clone": (Git, "__call__", "after", _is_git("clone")),
}


_APIS = (OpenAiBatches, AnthropicBatches)
AROUND_A_BATCH = {
    "line not committed": (batch_lines, "add", "after", None),
    "before sending": (Books, "begin_sending", "before", None),
    "before the upload": (_APIS, "create", "before", None),
    "after the upload": (OpenAiBatches, "_create_from", "before", None),
    "after the creation": (Books, "note_created", "before", None),
    "before the collection": (Tending, "_collect", "before", None),
    "collection not committed": (batch_lines, "answer", "after", None),
    "half a collection": (Books, "close", "before", None),
    "after the collection": (Tending, "_remove", "before", None),
    "answer not taken": (batch_lines, "remove", "after", None),
    "before a cancel": (_APIS, "cancel", "before", None),
    "after a cancel": (Books, "note_cancelled", "before", None),
}


def client_for(env):
    return Client(worker=True, env=env, allow_shell=True, app=[own_code.__file__])


def start(client, kind, run_id, protocol):
    if kind in IN_BATCHES:
        return client.start(IN_BATCHES[kind], run_id, id=run_id, model=MODELS[protocol], economy="10m")
    if kind in IN_A_REPOSITORY and not Path(run_id).exists():
        with_plan(*TASKS, folder=run_id)
    source = (
        own_code.source_of(kind, run_id)
        if kind in OWN_CODE
        else (KINDS | {"optimize": OPTIMIZE, "cases": CASES, "plan": PLAN})[kind]
    )
    return client.start(source, run_id, id=run_id, model=f"{protocol}/gpt-6-luna")


def see_through(run):
    """Wait for the run's end, and answer its approval as a person would."""
    while (status := run.status()).flow == "hurried" and not status.ended_at:
        with suppress(TimeoutError, InputError):
            if any(batch.state == "running" for batch in status.batches):
                run.hurry()
            return run.result(timeout=0.3)
    while run.status().flow == "campaign":
        with suppress(TimeoutError):
            return run.result(timeout=1)
        for asked in run.status().approvals:
            run.approve(request=asked.id, text=f"{asked.draft}, mended", by="matrix")
    return run.result()


@contextmanager
def _worker(env, folder):
    os.chdir(folder)
    os.environ["CASE_PROTOCOL"] = env["CASE_PROTOCOL"]
    logging.disable(logging.WARNING)  # Outages are the point here.
    try:
        with client_for(env) as client:
            yield client
    except UnavailableError:
        sys.exit(SERVER_AWAY)


def start_and_die(env, folder, run_id, kind, boundary, nth):
    owner, name, when, counts = (
        BOUNDARIES
        | AROUND_A_BATCH
        | AROUND_FILES
        | IN_A_CAMPAIGN
        | (IN_THE_GATEWAY if kind in OWN_CODE else {})
    )[boundary]
    reached = itertools.count(1)

    def maybe_die(now, arguments):
        if now == when and (counts is None or counts(*arguments)) and next(reached) == nth:
            os.kill(os.getpid(), signal.SIGKILL)

    def fatal(real):
        def wrapper(*arguments, **named):
            maybe_die("before", arguments)
            result = real(*arguments, **named)
            maybe_die("after", arguments)
            return result

        return wrapper

    for each in owner if isinstance(owner, tuple) else [owner]:
        setattr(each, name, fatal(getattr(each, name)))
    with _worker(env, folder) as client:
        see_through(start(client, kind, run_id, env["CASE_PROTOCOL"]))


def survive(env, folder, run_id, forgetful):
    if forgetful:
        results.get = lambda *_: None
    with _worker(env, folder) as client:
        see_through(client.get(run_id))
