"""Which changes `only` and `protect` forbid."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path

from rondel_activities.execution.stored_run import StoredRun
from rondel_core.flow.model import Optimize, ShellStep
from rondel_core.flow.parts import Repo
from rondel_core.flow.queries import with_inner_steps
from rondel_core.optimizing.paths import configures_tests
from rondel_core.optimizing.scripts import scripts_run_by
from rondel_core.text import printable
from rondel_repositories.clones import Clone

# Only names that say "check": any other script may be the very thing that is being worked on.
_SCRIPT = re.compile(
    r"(?<![\w./-])(?=[\w./-]*\b(?:\w+_)?(?:check|test|verify|lint|ci))([\w./-]+\.(?:ba)?sh|\./[\w/-]+)(?![\w./-])"
)


def scripts_of_checks(run: StoredRun) -> list[str]:
    """The shell scripts that the flow's checks run. A step that rewrote one could pass without doing anything."""
    checks = (run.step(node.index) for node in run.submission.plan.descendants() if node.only_checks)
    return [
        found
        for step in checks
        if isinstance(step, ShellStep) and not step.cwd
        for found in _SCRIPT.findall(step.shell)
    ]


def scripts_of_measure(loop: Optimize) -> set[str]:
    commands = (step for step in with_inner_steps(loop.measure + loop.confirm) if isinstance(step, ShellStep))
    return {script for step in commands for script in scripts_run_by(step.shell)}


def forbidden_changes(
    clone: Clone, rules: Repo, prefix: str, old: str, new: str, check_scripts: Collection[str] = ()
) -> tuple[list[str], str | None]:
    """The paths that may not differ between two trees but do, and a sentence about the first rule that they break."""
    changed, only, protect = clone.changed(old, new), rules.only, rules.protect
    allowed = set(clone.changed(old, new, only, prefix) if only else changed)
    named = {Path(pattern).name for pattern in only}
    # A command may change its folder first, so a script is known by the end of its path.
    endings = tuple(
        f"/{os.path.normpath(each).replace('../', '')}"
        for each in check_scripts
        if Path(each).name not in named
    )
    scripts = {path for path in changed if f"/{path}".endswith(endings)}
    broken = {
        "`protect` forbids": clone.changed(old, new, protect, prefix) if protect else [],
        "is outside `only`": [path for path in changed if path not in allowed],
        "is the check itself": clone.rewritten(old, new, scripts),
        # With `protect`, files that configure tests are protected too, unless `only` names them.
        # Otherwise a change could pass by switching the protected tests off.
        "configures tests, so `protect` covers it": [
            path for path in changed if protect and configures_tests(path) and Path(path).name not in named
        ],
    }
    said = (
        printable(f"changed `{'`, `'.join(paths[:5])}`, which {rule}.")
        for rule, paths in broken.items()
        if paths
    )
    return sorted({path for paths in broken.values() for path in paths}), next(said, None)
