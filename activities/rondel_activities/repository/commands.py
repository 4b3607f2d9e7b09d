"""Commands in a copy: what each may read and write, the `setup` command, and the tool `run_command`."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from rondel_activities.builtin.command_value import Ended
from rondel_activities.builtin.confinement import Confinement
from rondel_activities.builtin.shell import Command
from rondel_activities.repository.imports import environment_for, environments_for
from rondel_core.config.settings import Settings
from rondel_core.flow.model import ShellStep
from rondel_core.flow.parts import Repo
from rondel_core.functions import Invocation, Returned
from rondel_core.planning.commands import CommandUse
from rondel_repositories.copies import Copy
from rondel_repositories.sandbox.confining import sandbox_works
from rondel_repositories.sandbox.policy import Policy, usually_writable

_SIGN_INS = (".claude", ".claude.json", ".codex")
_TOOL_SECONDS, _MOST_TOOL_SECONDS = 120, 1800
_TOOL_OUTPUT = 16_000


def is_confined(rules: Repo) -> bool:
    """Whether Rondel's own sandbox is in force."""
    return rules.sandbox is True and sandbox_works()


def is_sandboxed(rules: Repo) -> bool:
    """Whether any sandbox is in force: Rondel's own, or one that the user named."""
    return is_confined(rules) or isinstance(rules.sandbox, list)


@dataclass(frozen=True)
class Commands:
    """Makes the commands that run in one copy."""

    copy: Copy
    rules: Repo
    settings: Settings
    private: Sequence[Path]
    """Rondel's own files, which no command may read."""

    def confinement(self, command: str, also_writable: Sequence[Path] = ()) -> Confinement:
        own_prefix = self.rules.sandbox if isinstance(self.rules.sandbox, list) else ()
        policy = self._policy(command, also_writable) if is_confined(self.rules) else None
        return Confinement(policy, own_prefix, self.rules.pass_env)

    def run(self, command: str, key: str, abandoned: Future[None]) -> Ended:
        made = Command(
            ShellStep.model_validate({"id": "command", "shell": command}),
            environment_for(self.copy, {}, command),
            b"",
            self.copy.folder,
            self.settings,
            is_users_own=False,
            terminal=None,
            use=CommandUse(),
            confinement=self.confinement(command),
        )
        return made.execute(made.inherited() | dict(made.env), key, abandoned)

    def as_tool(self, invocation: Invocation) -> Returned:
        command, seconds = (
            invocation.arguments.get("command"),
            invocation.arguments.get("timeout") or _TOOL_SECONDS,
        )
        if not (isinstance(command, str) and command.strip() and isinstance(seconds, int | float)):
            return Returned(
                "Error: give `command` as text, and any `timeout` as a number of seconds.", failed=True
            )
        over: Future[None] = Future()
        invocation.when_abandoned(over.cancel)
        timer = threading.Timer(seconds := min(max(seconds, 1), _MOST_TOOL_SECONDS), over.cancel)
        timer.daemon = True
        timer.start()
        try:
            ended = self.run(f"exec 2>&1\n{command}", invocation.key, over)
        finally:
            timer.cancel()
        output = (ended.stdout.tail() + ended.stderr.tail()).strip()
        cut = "[Only the end is shown.]\n" if len(output) > _TOOL_OUTPUT else ""
        how = f"It was stopped after {seconds:g} s." if over.done() else f"Exit status {ended.code}."
        return Returned(f"{how}\n{cut}{output[-_TOOL_OUTPUT:]}".strip(), failed=ended.code != 0)

    def _policy(self, command: str, also_writable: Sequence[Path]) -> Policy:
        copy, checkout = self.copy, self.copy.checkout
        writable = [
            copy.top,
            *also_writable,
            *usually_writable(os.environ),
            *checkout.paths_named(self.rules.writable),
        ]
        hidden = [Path(checkout.top), Path(checkout.git_folder or checkout.top), *self.private]
        hidden += [path for name in _SIGN_INS if (path := Path.home() / name) not in also_writable]
        readable = [copy.shadows, copy.clone.git_dir / "objects", *environments_for(copy, command)]
        readable += [
            Path(checkout.top, name) for name in checkout.borrowed if name not in checkout.back_links
        ]
        # An agent's program may be installed in the folder that also holds its sign-in.
        readable += [Path.home() / ".claude" / "local", Path.home() / ".codex" / "packages"]
        return Policy(*([path.resolve() for path in paths] for paths in (writable, hidden, readable)))
