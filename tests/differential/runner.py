"""Runs programs on one package, each in a fork of this process, so that the package is imported once.

It reads a job from each line, and writes the fork's process id and then, once that has ended, its result.
"""

import asyncio
import importlib
import inspect
import itertools
import json
import os
import sys
import traceback
from pathlib import Path

import openai  # noqa: F401
from differential import agent_framework_programs, praisonai_programs  # noqa: F401
from differential.programs import PROGRAMS

MODULES = {
    "rondel": ["rondel", "rondel._python.aliases", "rondel._python.harness", "rondel_worker.host"],
    "praisonai_programs": ["praisonaiagents.workflows", "praisonaiagents", "praisonaiagents.agent.agent"],
    "agent_framework_programs": [
        "agent_framework",
        "agent_framework.openai",
        "agent_framework._harness._agent",
    ],
}


class Api:
    """A package's names, and the two things that a program must say differently to each."""

    def __init__(self, side):
        self._is_ours, self._runs = side == "rondel", itertools.count(1)
        self._modules = [importlib.import_module(name) for name in MODULES[side]][: 1 if self._is_ours else 2]

    def __getattr__(self, name):
        return next(getattr(module, name) for module in self._modules if hasattr(module, name))

    def client(self, model="gpt-4o-mini"):
        return (self.ChatClient if self._is_ours else self.OpenAIChatCompletionClient)(model)

    def durably(self):
        return {"run_id": f"run-{next(self._runs)}"} if self._is_ours else {}


def run(api, job):
    os.environ.update(job["env"])
    os.chdir(job["folder"])
    os.dup2(log := os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1), os.dup2(log, 2)
    try:
        result = PROGRAMS[job["program"]].run(api)
        Path("result").write_text(json.dumps(asyncio.run(result) if inspect.iscoroutine(result) else result))
    except BaseException:
        traceback.print_exc()
    sys.exit()


def main():
    api = Api(sys.argv[1])
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            run(api, json.loads(line))
        print(child, flush=True)
        print(os.waitpid(child, 0)[1], flush=True)


if __name__ == "__main__":
    main()
