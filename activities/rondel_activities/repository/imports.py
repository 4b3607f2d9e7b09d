"""Making a Python command that runs in a copy of a repository import the code of that copy.

An editable install points at the user's checkout, so the command would otherwise run the unchanged code.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from rondel_repositories.copies import Copy

_NAMED_PROGRAMS = re.compile(r"""([~$/][^\s'";&|()]*/bin)/""")
_QUOTED_PATH = re.compile(r"""['"](/[^'"\n]+)['"]""")


def environments_for(copy: Copy, command: str) -> list[Path]:
    """The Python environments that a command may use: those on `PATH`, and those that it names by their path."""
    folders = [*os.get_exec_path(), *_NAMED_PROGRAMS.findall(command)]
    found = (
        Path(os.path.expandvars(each)).expanduser().parent
        for each in folders
        if each.startswith(("/", "~/", "$"))
    )
    return [
        each
        for each in dict.fromkeys(found)
        if each != Path(copy.checkout.top)
        and any(os.path.lexists(each / sign) for sign in ("pyvenv.cfg", "conda-meta"))
    ]


def environment_for(copy: Copy, own: dict[str, str], command: str) -> dict[str, str]:
    """The step's own variables (`own`), plus those that make Python import from the copy."""
    links = (Path(copy.checkout.top, link) for link in copy.checkout.links)
    linked = [folder for folder in links if (folder / "pyvenv.cfg").exists()]
    on_path = [Path(found).parent.parent for name in ("python", "python3") if (found := shutil.which(name))]
    on_path += environments_for(copy, command)
    roots = [root for environment in (*linked, *on_path) for root in _editable_roots(environment)]
    moved = [str(place) for root in roots if (place := copy.place_of(root)) != root]
    given = filter(None, own.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep))
    moved += [str(copy.place_of(Path(each))) if Path(each).is_absolute() else each for each in given]
    # Python takes an edit of the same size in the same second for no edit, and would run its old bytecode.
    own = {"PYTHONDONTWRITEBYTECODE": "1"} | own
    env = own | ({"PYTHONPATH": os.pathsep.join(dict.fromkeys(moved))} if moved else {})
    # A program that the checkout has on `PATH`, such as one of its scripts, is taken from the copy.
    kept = {str(each / "bin") for each in on_path}
    folders = [
        each if each in kept or not each.startswith("/") else str(copy.place_of(Path(each)))
        for each in os.get_exec_path()
    ]
    env = {"PATH": os.pathsep.join([*(str(each / "bin") for each in linked[:1]), *folders])} | env
    if linked:
        # Use the linked virtual environment, but keep `uv run` from syncing it. A sync would install the
        # copy's code into the user's own environment.
        env = {"UV_NO_SYNC": "1"} | env
    return env


def _editable_roots(environment: Path) -> Iterator[Path]:
    """The folders that a virtual environment's editable installs import from.

    A `.pth` file lists such folders directly. An import hook names packages, whose parents are the folders. A plain
    install of a folder holds an old copy of its code, so that folder is given too.
    """
    for packages in environment.glob("lib/python*/site-packages"):
        for listing in packages.glob("*.pth"):
            yield from (
                Path(line) for line in listing.read_text(errors="replace").splitlines() if line[:1] == "/"
            )
        for record in packages.glob("*.dist-info/direct_url.json"):
            origin = json.loads(record.read_bytes())
            if "dir_info" in origin and not origin["dir_info"].get("editable"):
                project = Path(url2pathname(urlsplit(origin["url"]).path))
                yield project / "src" if (project / "src").is_dir() else project
        for hook in packages.glob("_*editable*.py"):
            for named in map(Path, _QUOTED_PATH.findall(hook.read_text(errors="replace"))):
                yield named.parent.parent if named.name == "__init__.py" else named.parent
