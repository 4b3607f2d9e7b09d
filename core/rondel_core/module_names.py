"""Naming a user's module so that another process, perhaps in another folder or on another host, finds it."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from types import ModuleType


@dataclass(frozen=True)
class ModuleName:
    parts: tuple[str, ...]
    """Its path from the working folder, or its dotted name: `("a", "tools")` for `a/tools.py` and `a.tools`."""
    file: Path
    """Where it is, or was for the process that named it."""

    def __str__(self) -> str:
        return "/".join(self.parts)

    @classmethod
    def written_as(cls, written: str, folder: Path) -> ModuleName:
        """The name of a module that was given as a file or as a dotted name, as `--app` takes it."""
        if not written.endswith(".py"):
            return cls(tuple(written.split(".")), folder / f"{written.replace('.', '/')}.py")
        file, folder = (folder / written).resolve(), folder.resolve()
        inside = file.relative_to(folder) if file.is_relative_to(folder) else Path(file.name)
        return cls(_without_suffix(inside), file)

    @classmethod
    def of(cls, module: ModuleType) -> ModuleName:
        if not (file := vars(module).get("__file__")):
            return cls((module.__name__,), Path(module.__name__))
        if "." in module.__name__ or "site-packages" in file:
            return cls(tuple(module.__name__.split(".")), Path(file).resolve())
        return cls.written_as(file, Path.cwd())

    def closeness(self, loaded: ModuleName) -> int:
        """How well a module of this process fits this name. 0 means that it is another module.

        `a/tools.py` does not fit `b/tools.py`. But a deploy may put the code in a new folder, and a container
        may hold only a part of the tree, so the start of the path may differ.
        """
        if loaded.file == self.file:
            return 1000
        whole = _without_suffix(loaded.file)
        is_moved = whole[-len(self.parts) :] == self.parts
        is_a_part = self.parts[-len(loaded.parts) :] == loaded.parts and not self.file.exists()
        pairs = zip(reversed(whole), reversed(_without_suffix(self.file)), strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return max(1, shared) if is_moved or is_a_part else 0


def _without_suffix(file: Path) -> tuple[str, ...]:
    return file.parent.parts if file.stem == "__init__" and file.parent.parts else file.with_suffix("").parts
