"""Making a Python command that runs in a try's copy of a repository import the code of that copy.

An editable install points at the user's checkout, so the command would otherwise run the unchanged code.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from rondel_repositories.copies import Copy

_QUOTED_PATH = re.compile(r"""['"](/[^'"\n]+)['"]""")


def environment_for(copy: Copy, own: dict[str, str]) -> dict[str, str]:
    """The step's own variables (`own`), plus those that make Python import from the try's copy."""
    links = (Path(copy.checkout.top, link) for link in copy.checkout.links)
    linked = [folder for folder in links if (folder / "pyvenv.cfg").exists()]
    on_path = [Path(found).parent.parent for name in ("python", "python3") if (found := shutil.which(name))]
    roots = [root for environment in (*linked, *on_path) for root in _editable_roots(environment)]
    moved = [str(place) for root in roots if (place := copy.place_of(root)) != root]
    given = filter(None, own.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep))
    moved += [str(copy.place_of(Path(each))) if Path(each).is_absolute() else each for each in given]
    env = own | ({"PYTHONPATH": os.pathsep.join(dict.fromkeys(moved))} if moved else {})
    if linked:
        # Use the linked virtual environment, but keep `uv run` from syncing it. A sync would install the
        # try's code into the user's own environment.
        env = {
            "UV_NO_SYNC": "1",
            "PATH": f"{linked[0] / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}",
        } | env
    return env


def _editable_roots(environment: Path) -> Iterator[Path]:
    """The folders that a virtual environment's editable installs import from.

    A `.pth` file lists such folders directly. An import hook names packages, whose parents are the folders.
    """
    for packages in environment.glob("lib/python*/site-packages"):
        for listing in packages.glob("*.pth"):
            yield from (
                Path(line) for line in listing.read_text(errors="replace").splitlines() if line[:1] == "/"
            )
        for hook in packages.glob("_*editable*.py"):
            for named in map(Path, _QUOTED_PATH.findall(hook.read_text(errors="replace"))):
                yield named.parent.parent if named.name == "__init__.py" else named.parent
