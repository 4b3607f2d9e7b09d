"""`rondel doctor --live`: three small runs that show whether a real provider does what Rondel relies on."""

from __future__ import annotations

import secrets
from collections.abc import AsyncIterator, Callable
from typing import Any

from rondel_activities.observing import Observer, RequestReport
from rondel_client.diagnosis import Diagnosed
from rondel_client.display import wording
from rondel_client.models import RunStatus
from rondel_client.submit.preparing import OpenedFlow, open_flow, prepare_run
from rondel_client.submit.user_code import CompiledFlow
from rondel_core.billing.pricing import is_priced
from rondel_core.config.providers import route_for
from rondel_core.config.settings import Settings
from rondel_core.functions import Function, Returned
from rondel_core.text import as_text, excerpt
from rondel_worker.runner import Runner

_LIMITS = {"max_tokens": 1024, "retries": 1, "timeout": 120}
_USD_FOR_A_RUN = 0.25
_TOOL = {
    "description": "Gives the code of a door.",
    "parameters": {"type": "object", "properties": {"door": {"type": "string"}}, "required": ["door"]},
}


class LiveCheck(Observer):
    def __init__(self, settings: Settings) -> None:
        self._settings, self._route = settings, route_for(settings.default_model, settings)
        self._code, self._tag = str(secrets.randbelow(9000) + 1000), {"doctor": secrets.token_hex(4)}
        self._replies: list[RequestReport] = []

    def request_ended(self, report: RequestReport) -> None:
        if report.settlement.state == "answered":
            self._replies.append(report)

    async def results(self) -> AsyncIterator[tuple[str, Diagnosed]]:
        checks: dict[str, tuple[dict[str, Any], Callable[[RunStatus], Diagnosed]]] = {
            "stream": ({"prompt": "Count from one to twenty, in words."}, self._stream),
            "tools": (
                {"prompt": "Look up the code of the red door, and tell me it.", "tools": ["door_code"]},
                self._tools,
            ),
            "schema": ({"prompt": "What is 6 times 7?", "schema": {"product": "integer"}}, self._schema),
        }
        runner = Runner(self._settings)
        try:
            (await runner.host()).observe(self)
            for name, (step, judge) in checks.items():
                run = await self._run(runner, name, step)
                if run.stop_reason == "finished":
                    yield name, judge(run)
                else:
                    yield name, ("error", run.error.message if run.error else run.explanation)
                if name == "stream" and not self._replies:
                    return
            yield "usage", self._usage(runner)
        finally:
            await runner.close()

    async def _run(self, runner: Runner, name: str, step: dict[str, Any]) -> RunStatus:
        self._replies.clear()
        tool = Function(lambda _: Returned(self._code), lambda: _TOOL)
        budget = {"calls": 8} | ({"usd": _USD_FOR_A_RUN} if is_priced(self._route) else {})
        source = {"name": f"doctor-{name}", "budget": budget, "max_wait": 10, "steps": [step | _LIMITS]}
        checked = open_flow(source).checked
        opened = OpenedFlow(checked, program=CompiledFlow(checked, {"door_code": tool}))
        await runner.start(new := prepare_run(opened, self._settings, None, {"tags": self._tag}))
        await runner.work(new.id)
        return runner.service.queries.status(new.id)

    def _stream(self, run: RunStatus) -> Diagnosed:
        answered = f"`{self._route.name}` answered over the protocol `{self._route.protocol}`"
        if (pieces := len(self._replies[-1].completion.content)) > 1:
            return "ok", f"{answered}, in {pieces} pieces."
        return "warning", f"{answered}, but in one piece. You will see no live text."

    def _tools(self, run: RunStatus) -> Diagnosed:
        if not any(reply.completion.tool_calls for reply in self._replies):
            return "warning", f"The model did not call the tool. It said: {excerpt(as_text(run.output))}"
        if self._code not in as_text(run.output):
            return "warning", "The model called the tool, but its answer does not hold the tool's result."
        return "ok", "The model called a tool, and used its result."

    def _schema(self, run: RunStatus) -> Diagnosed:
        if len(self._replies) > 1:
            return "warning", "The reply fitted the schema only after a repair. Each repair is another call."
        return "ok", "The reply fitted the schema at once."

    def _usage(self, runner: Runner) -> Diagnosed:
        bill = runner.service.queries.cost(None, tags=self._tag)
        answered = [call for call in bill.calls if call.state == "answered"]
        if any(call.input_tokens is None for call in answered):
            return "warning", "A reply came with no token count, so its cost is unknown."
        if bill.usd is None:
            return "warning", (
                f'Tokens are counted, but the model has no price. Add [prices."{self._route.name}"] to config.toml.'
            )
        return "ok", f"Every reply came with its token count. These checks: {wording.spend(bill)}."
