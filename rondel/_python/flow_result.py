"""What an `AgentFlow` gives back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import PrivateAttr
from pydantic_core import to_jsonable_python

from rondel_client.models import CostSummary, Items, LoopStatus, RunError, Status
from rondel_core.messages.endings import StopReason
from rondel_core.messages.verdict import Standing


class Fields(dict[str, Any]):
    """A dict whose values can also be read as attributes."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(name)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ({name: self[name] for name in self},)


class _ItemsAndPairs(Items):
    """A batch's item counts, which can also be called like `dict.items`.

    `FlowResult.items` must be both: it is a field of the run, and the method by which `json.dumps` reads a
    dict.
    """

    _result: FlowResult = PrivateAttr()

    def __call__(self) -> list[tuple[str, Any]]:
        return [(name, to_jsonable_python(self._result[name], fallback=str)) for name in self._result]

    def __bool__(self) -> bool:
        return self._result["items"] is not None


class FlowResult(Fields):
    """A run's fields, with `output`, `variables` and each step's `output` as Python values."""

    id: str
    status: Status
    stop_reason: StopReason | None
    verdict: Standing | None
    fell_short: str | None
    output: Any
    variables: dict[str, Any]
    steps: list[Fields]
    """Each has `name` (also as `step`), `path`, `status` and `output`."""
    error: RunError | None
    loops: list[LoopStatus]
    cost: CostSummary

    @property
    def items(self) -> _ItemsAndPairs:  # type: ignore[override]
        """The item counts of the run's batch. The object is falsy if the run has no batch.

        Called as `items()`, it returns the result's (name, value) pairs, with each value as JSON data.
        """
        counts = self["items"] or {
            "total": 0,
            "passed": 0,
            "failed": 0,
            "available": 0,
            **dict.fromkeys(("projected_usd", "projected_low_usd", "projected_high_usd")),
        }
        both = _ItemsAndPairs(**dict(counts))
        both._result = self
        return both
