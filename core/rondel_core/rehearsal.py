"""What a test has asked of the steps that this process runs. `rondel.testing` sets it, and nothing else does."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(eq=False)
class Crash:
    """A crash that a test has planned."""

    call: int | str
    """The number of a call of a model or of a marked function, from 1, or the name of a marked function."""
    is_recorded: bool
    """Whether the call's result is stored before the crash."""
    happened: bool = False
    _calls_seen: int = 0

    def is_due(self, name: str | None) -> bool:
        """Count a call that has just been made, and say whether the crash comes there."""
        self._calls_seen += 1
        is_due = not self.happened and self.call in (self._calls_seen, name)
        self.happened |= is_due
        return is_due


@dataclass
class Rehearsal:
    crashes: list[Crash] = field(default_factory=list)
    skipped_sleeps: list[float] | None = None
    """If this is a list, sleeps end at once, and their seconds are added to it."""

    def crash_after(self, name: str | None) -> Crash | None:
        return next(iter([crash for crash in self.crashes if crash.is_due(name)]), None)

    def length_of_sleep(self, seconds: float) -> float:
        if self.skipped_sleeps is None:
            return seconds
        self.skipped_sleeps.append(seconds)
        return 0


REHEARSAL = Rehearsal()
