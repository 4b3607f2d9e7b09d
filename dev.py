"""Sets up `.venv` in this folder and runs something in it. It needs only Python 3.11 or newer.

python3 dev.py demo           any `rondel` command
python3 dev.py test           the tests; more arguments go to pytest
python3 dev.py test-long      the tests that take long, which `test` leaves out
python3 dev.py test-crashes   the whole crash matrix
python3 dev.py test-real      the examples against a real model, which it downloads
python3 dev.py test-dialects  the same programs on PraisonAI, Agent Framework and Rondel; flows from Runtype's SDK
python3 dev.py test-clients   other makers' clients under `rondel exec`, their MCP servers, and their coding agents
python3 dev.py lint           ruff, mypy, the import rules and ESLint
python3 dev.py bench          the benchmarks, or those that you name
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / "bin"


def call(*command: str | Path, **env: str) -> None:
    if code := subprocess.call(command, cwd=ROOT, env=os.environ | env):
        sys.exit(code)


def install(*groups: str) -> None:
    """Install Rondel, and these of its dependency groups."""
    import tomllib  # Here, so that an older Python gets as far as being told that it is too old.

    project = (ROOT / "pyproject.toml").read_text()
    stamp, wanted = VENV / "-".join(["installed", *groups]), f"{ROOT}\n{project}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing Rondel in {VENV} ...", file=sys.stderr)
    if not (BIN / "pip").exists():
        call(sys.executable, "-m", "venv", "--clear", VENV)
    # The tests compile what they use, which is a small part of what they install.
    lazily = "dev" in groups
    # The groups are read here, since the pip that comes with Python 3.11 has no --group.
    tools = [each for group in groups for each in tomllib.loads(project)["dependency-groups"][group]]
    packages = ("--quiet", "--editable", ".", *tools)
    # CI puts uv there, as it is far quicker. It does not read pip's settings, so it may not reach a mirror.
    uv = [BIN / "uv", "pip", "install", "--python", BIN / "python", *["--compile-bytecode"] * (not lazily)]
    if not (BIN / "uv").exists() or subprocess.call([*uv, *packages], cwd=ROOT):
        call(BIN / "python", "-m", "pip", "install", *["--no-compile"] * lazily, *packages)
    stamp.write_text(wanted)


def main(arguments: list[str]) -> None:
    job, rest = (arguments or ["--help"])[0], arguments[1:]
    if job in ("test", "test-long"):
        install("dev")
        chosen = ["-m", "not long" if job == "test" else "long", *rest]
        # The tests start hundreds of processes, which should not each compile Rondel again.
        call(BIN / "pytest", "--numprocesses=3", "--dist=worksteal", *chosen, PYTHONDONTWRITEBYTECODE="")
    elif job == "test-real":
        install("dev", "real-model")
        call(BIN / "pytest", "-s", "tests/real_model", *rest, RONDEL_TEST_REAL_MODEL="1")
    elif job == "test-dialects":
        install("dev", "differential")
        call(BIN / "pytest", "--numprocesses=3", "tests/differential", *rest, RONDEL_TEST_DIFFERENTIAL="1")
    elif job == "test-clients":
        install("dev", "clients")
        suites = (
            "tests/gateway/test_programs.py",
            "tests/providers/test_published_mcp_servers.py",
            "tests/repositories/test_coding_agents.py",
        )
        call(BIN / "pytest", *suites, *rest, RONDEL_TEST_CLIENTS="1")
    elif job == "lint":
        install("dev")
        call(BIN / "ruff", "check", ".")
        call(BIN / "ruff", "format", "--check", ".")
        call(BIN / "mypy")
        call(BIN / "mypy", "tests/typing/usage.py")
        call(BIN / "lint-imports")
        if not shutil.which("npm"):
            sys.exit("The page's scripts are checked by ESLint, which needs Node.js and npm. Install them.")
        call("npm", "install", "--no-package-lock", "--no-audit", "--no-fund", "--loglevel=error")
        call("npx", "eslint", "server/rondel_server/page/static")
    elif job == "bench":
        install("dev", "bench")
        call(BIN / "python", "-m", "benchmarks", *rest, PYTHONDONTWRITEBYTECODE="")
    elif job == "test-crashes":
        install("dev")
        call(
            BIN / "pytest",
            "-s",
            "tests/crash/test_matrix.py",
            "tests/crash/test_batches.py",
            *rest,
            RONDEL_TEST_KILLS="all",
        )
    else:
        install()
        os.execv(BIN / "rondel", ["rondel", job, *rest])


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036  # This file is what an older Python runs first.
        sys.exit("Rondel needs Python 3.11 or newer.")
    main(sys.argv[1:])
