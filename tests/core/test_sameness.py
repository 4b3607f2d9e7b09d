"""An earlier release's run goes on with today's program, unless the user has changed that."""

import pytest

from rondel_core.flow.sameness import is_same_program
from rondel_core.messages.submission import FORMAT, Submission


def compiled(prompt="Write {{ input }}", **more):
    return {"open_scope": True, "steps": [{"id": "a", "prompt": prompt, **more}, {"id": "b", "call": "b"}]}


@pytest.mark.parametrize(
    ("before", "today", "is_same"),
    [
        (compiled(), compiled(thread="__memory", system="Mind the criteria."), True),
        (compiled('Write {{ "{" }}{user-name}}'), compiled("Write {{ __named_75 }}"), True),
        (compiled(), compiled("Praise {{ input }}"), False),
        (compiled(), compiled(model="other"), False),
        (compiled(), compiled(guard="a:guard"), False),
    ],
)
def test_only_what_the_user_wrote_is_compared(before, today, is_same):
    assert is_same_program(Submission(before, plan=None, format=2), today) is is_same
    assert not is_same_program(Submission(before, plan=None, format=FORMAT), today)
