"""Making a command in a try's copy import the try's code, where an editable install points at the checkout."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from rondel_repositories.copies import Copy

_QUOTED_PATH = re.compile(r"""['"](/[^'"\n]+)['"]""")


def environment_for(copy: Copy, own: dict[str, str]) -> dict[str, str]:
    """`own` is what the step sets."""
    links = (Path(copy.checkout.top, link) for link in copy.checkout.links)
    linked = [folder for folder in links if (folder / "pyvenv.cfg").exists()]
    on_path = [Path(found).parent.parent for name in ("python", "python3") if (found := shutil.which(name))]
    roots = [root for environment in (*linked, *on_path) for root in _editable_roots(environment)]
    moved = [str(place) for root in roots if (place := copy.place_of(root)) != root]
    given = filter(None, own.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep))
    moved += [str(copy.place_of(Path(each))) if Path(each).is_absolute() else each for each in given]
    env = own | ({"PYTHONPATH": os.pathsep.join(dict.fromkeys(moved))} if moved else {})
    if linked:
        # A sync would install the try into the user's own environment.
        env = {
            "UV_NO_SYNC": "1",
            "PATH": f"{linked[0] / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}",
        } | env
    return env


def _editable_roots(environment: Path) -> Iterator[Path]:
    """A `.pth` file lists folders to import from. An import hook names the packages inside them."""
    for packages in environment.glob("lib/python*/site-packages"):
        for listing in packages.glob("*.pth"):
            yield from (
                Path(line) for line in listing.read_text(errors="replace").splitlines() if line[:1] == "/"
            )
        for hook in packages.glob("_*editable*.py"):
            for named in map(Path, _QUOTED_PATH.findall(hook.read_text(errors="replace"))):
                yield named.parent.parent if named.name == "__init__.py" else named.parent
