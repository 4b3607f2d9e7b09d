"""A script that downloads Temporal's CLI, which contains the server, to the path given as its argument.

It runs in a process of its own, so that the package manager starts no threads in the user's program.
"""

from __future__ import annotations

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

_PACKAGE = "temporalio-cli >=1.7,<2"


async def _from_conda_forge(folder: Path, progress: Progress) -> Path:
    import rattler

    bar = progress.add_task("Fetching Temporal's server (once)", total=None)

    class Reporter(rattler.InstallerReporter):
        def on_download_progress(self, download_idx: int, done: int, total: int | None) -> Any:
            progress.update(bar, completed=done, total=total)

    reporter = Reporter()  # type: ignore[abstract]  # Its other methods do nothing by default.
    records = await rattler.solve(
        ["conda-forge"],
        [_PACKAGE],
        gateway=rattler.Gateway(cache_dir=folder / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, folder / "prefix", cache_dir=folder / "packages", show_progress=False, reporter=reporter
    )
    return folder / "prefix" / "bin" / "temporal"


async def _from_temporal(folder: Path, progress: Progress) -> Path:
    from temporalio.testing import WorkflowEnvironment

    progress.add_task("Fetching Temporal's server from its makers", total=None)
    # The SDK downloads the CLI only as part of starting a server, so start a server and stop it at once.
    await (await WorkflowEnvironment.start_local(download_dest_dir=str(folder))).shutdown()
    return next(folder.glob("temporal*"))


def main(target: Path) -> int:
    console = Console(stderr=True)
    if not console.is_terminal:
        print("Fetching Temporal's server (once)...", file=sys.stderr)
    for source in (_from_conda_forge, _from_temporal):
        columns = (TextColumn("{task.description}"), BarColumn(), DownloadColumn())
        try:
            with (
                tempfile.TemporaryDirectory(dir=target.parent) as folder,
                Progress(*columns, console=console, disable=not console.is_terminal) as progress,
            ):
                program = asyncio.run(source(Path(folder), progress))
                whole = Path(shutil.copy(program, Path(folder) / "whole"))
                whole.chmod(0o755)
                whole.replace(target)
                return 0
        except Exception as error:
            print(" ".join(str(error).split())[:300])
    return 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
