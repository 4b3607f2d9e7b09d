"""What a program of the differential suite is. Each is written once, and gets either package as `api`.

Users' texts and the model's replies carry marks such as «task». Two calls agree when each role holds the
same marks, whatever the wording around them.
"""

from dataclasses import dataclass, field

PROGRAMS = {}


@dataclass
class Program:
    run: object
    replies: dict = field(default_factory=dict)
    """By the first mark of the system prompt: replies in order, or a function of the request. Else «who1», «who2»…"""
    at_once: bool = False
    """Its calls have no fixed order."""
    differs: tuple = ()
    """The differences that Rondel keeps, and that this program shows."""
    results: tuple | None = None
    """Theirs and ours, where those differ."""


def program(run=None, **about):
    def register(run):
        PROGRAMS[f"{run.__module__.rpartition('.')[2]}:{run.__name__}"] = Program(run, **about)
        return run

    return register(run) if run else register
