"""Saying before a run where `economy` will save little or nothing."""

from __future__ import annotations

from rondel_core.config.providers import ModelRoute, has_batches
from rondel_core.config.settings import Settings
from rondel_core.errors import Problem
from rondel_core.flow.model import CodingAgentStep, ShellStep
from rondel_core.flow.parts import ModelOptions
from rondel_core.flow.queries import walk
from rondel_core.planning.plan import Finding
from rondel_core.planning.waiting import loops_with_small_batches
from rondel_formats.flows.loading import CheckedFlow


def economy_warnings(
    checked: CheckedFlow, routes: list[tuple[int, ModelRoute, ModelOptions]], settings: Settings
) -> list[Problem]:
    from rondel_core.billing.pricing import cheaper_way

    ways = [
        (index, route, voice, cheaper_way(route, voice.params, settings)) for index, route, voice in routes
    ]
    found = {
        _why_usual(route, voice, settings): ("NO_ECONOMY", index)
        for index, route, voice, way in ways
        if way is None
    }
    if any(way == "batch" for *_, way in ways):
        found |= {
            message: ("SMALL_BATCHES", index) for index, message in loops_with_small_batches(checked.flow)
        }
    for index, (step, _) in enumerate(walk(checked.flow)):
        if isinstance(step, CodingAgentStep) or (isinstance(step, ShellStep) and step.metered):
            found[f"`{step.label}` makes its own calls, which cannot wait. They cost the usual price."] = (
                "NO_ECONOMY",
                index,
            )
    if not (routes or found):
        found[
            "No step names a model before the run, so `economy` may save nothing. Your own code's calls cannot wait."
        ] = "NO_ECONOMY", 0
    return [
        checked.problem(Finding(code, message, checked.plan.locations[index]))
        for message, (code, index) in found.items()
    ]


def _why_usual(route: ModelRoute, voice: ModelOptions, settings: Settings) -> str:
    if voice.params.keys() & {"service_tier", "speed"}:
        why = "its `params` choose a tier or a speed"
    elif has_batches(route, settings):
        why = f'no batch price is known for it. If it has one, set `batch_factor` under [prices."{route.model}"]'
    else:
        why = f"it has no batches or flex tier. If it does have batches, set `batches = true` under [providers.{route.provider}]"
    return f"`economy` saves nothing on `{route.name}`, which runs as usual: {why}."
