"""The differences that Rondel keeps. Each names its row in the docs, and says what to overlook in a call."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Difference:
    in_the_docs: str
    overlook: object = None
    """Takes a call's marks by role, and gives what must still agree."""


def _without(role, *marks):
    return lambda call: call | {role: [mark for mark in call[role] if not mark.startswith(marks)]}


def _as_one_message(call):
    return call | {"user": sorted({*call["user"], *call["assistant"]}), "assistant": []}


INPUT = Difference("also the run's input and the current item", _without("user", "task", "item"))
ITEMS_APART = Difference(
    "each item starts from what the agent knew before the loop",
    lambda call: _without("user", "agent")(call) | {"assistant": []},
)
ONE_CONVERSATION = Difference("everyone hears the topic and every turn", lambda call: call | {"user": []})
LISTS = Difference("are lists")
TYPES = Difference("keeps its type")
RAISING = Difference("the run fails, and `start` returns it")
PARTIAL = Difference("gives `None`, and the flow goes on")
NUMBER_0 = Difference("the number 0 is false")
ROUTE = Difference("a key that equals the whole output wins")
MUTATION = Difference("are kept")
NO_LIST = Difference("`NOT_A_LIST`")
START = Difference("a response, with `.text`")

HISTORY = Difference("share one conversation", lambda call: _without("user", "task")(_as_one_message(call)))
NO_ECHO = Difference(
    "not repeated as progress",
    lambda call: call | {"user": [mark for mark in call["user"] if mark not in call["assistant"]]},
)
FEEDBACK = Difference("the feedback is the next input", _without("user", "feedback"))
JUDGE_FORM = Difference(
    "quoted in one message", lambda call: _as_one_message(call) if call["who"] == "judge" else call
)
LAST_CHECK = Difference("also checked after the last allowed iteration")
TEXT = Difference("the replies alone, joined by line breaks")
TOOL_ERROR = Difference("the exception's text", _without("tool", "secret"))
