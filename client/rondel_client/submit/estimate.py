"""The least and the most that a run can cost, from its flow, its items and the prices.

The least counts only the turns that are sure to be taken. The most has every loop run to its cap and every reply
reach its limit. Where the size of a prompt or a reply has no other bound, the model's context is the bound.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import ROUND_DOWN, ROUND_UP, Context
from functools import cache
from typing import Any

from rondel_client.models import Estimate
from rondel_client.submit.item_sources import known_list
from rondel_client.submit.new_run import NewRun
from rondel_core import limits
from rondel_core.billing.price_list import listed_context
from rondel_core.billing.pricing import TERMS_OF, ceiling_for, charge_for, cheaper_way, terms_of, with_way
from rondel_core.billing.usage import Usage
from rondel_core.config.providers import ModelRoute, route_for
from rondel_core.config.settings import Settings
from rondel_core.errors import StepError
from rondel_core.flow.model import ForEachStep, IfStep, ParallelStep, PromptStep, RepeatStep, Step
from rondel_core.flow.parts import ModelOptions
from rondel_core.flow.queries import compact_of, functions_of, speakers, walk, with_inner_steps
from rondel_core.languages.templates import render, root_reads
from rondel_core.planning.estimates import most_calls_of
from rondel_core.planning.names import variables_of
from rondel_core.units import dollars_to_picodollars, from_picodollars

_ASKS_FOR_JSON = 1 + limits.REPAIRS
"""A reply that cannot be read is repaired twice."""
_AROUND_A_PROMPT = 128
_MOST_CHARACTERS_A_TOKEN = 8
_TOKENS_WHEN_SENT_BACK = 4
"""The most tokens that one token of a reply is taken to become in another model's prompt."""
_TAGS = re.compile(r"{[{%].*?[%}]}", re.DOTALL)
_LAST = "previous_result"
_CAN_END_A_RUN = ("approval", "call")


@dataclass(frozen=True)
class _Range:
    """In picodollars. `most` is infinite if nothing bounds it, and `least` is NaN if a price is missing."""

    least: float = 0
    most: float = 0

    def __add__(self, other: _Range) -> _Range:
        return _Range(self.least + other.least, self.most + other.most)

    def times(self, fewest: int, most: float) -> _Range:
        return _Range(fewest and self.least * fewest, most and self.most and self.most * most)


@dataclass(frozen=True)
class _Reply:
    """In place of a variable's value: a reply that is not known yet."""

    most_tokens: float


def estimate(
    new: NewRun,
    known: Mapping[str, Any],
    items_of: Callable[[Step], Iterable[Any] | None],
    settings: Settings,
) -> Estimate:
    """`known` has the inputs, and `items_of` gives a `for_each`'s items if they are known."""
    submission, found = new.submission, _Range(0, math.inf)
    if not submission.own_code:
        found = _Estimator(new, items_of, settings).of_steps(
            new.flow.steps, {} if new.flow.open_scope else dict(known)
        )
    budget = submission.budget or {}
    most = min(found.most, dollars_to_picodollars(budget["usd"]) if "usd" in budget else math.inf)
    may_be_cut = submission.reuse or most < found.most or budget.keys() - {"usd"}
    least = 0 if may_be_cut and not math.isnan(found.least) else found.least
    return Estimate(
        least_usd=None if math.isnan(least) else Context(3, ROUND_DOWN).plus(from_picodollars(int(least))),
        most_usd=None if math.isinf(most) else Context(3, ROUND_UP).plus(from_picodollars(int(most))),
    )


class _Estimator:
    def __init__(
        self, new: NewRun, items_of: Callable[[Step], Iterable[Any] | None], settings: Settings
    ) -> None:
        self._new, self._items_of, self._settings = new, items_of, settings
        self._voices = {id(step): list(speakers(step, around).values()) for step, around in walk(new.flow)}
        self._may_have_ended = False
        self._price = cache(self._price_of)
        self._options = {id(voice): voice for voices in self._voices.values() for voice in voices}

    def of_steps(self, steps: Iterable[Step], names: dict[str, Any]) -> _Range:
        """Also puts what is known of each step's value into `names`."""
        total = _Range()
        for step in steps:
            is_optional = self._may_have_ended or step.when is not None or step.own_budget() or step.timeout
            found, earlier = self._of_step(step, names), step.variable in names
            if functions_of(step):  # A function may call a model itself.
                found = _Range(found.least, math.inf)
            total += found.times(0 if is_optional else 1, 1 + (step.retries or 0))
            self._may_have_ended |= step.kind in _CAN_END_A_RUN or bool(functions_of(step))
            for name in (*variables_of([step]), _LAST):
                names.pop(name, None)
            if isinstance(step, PromptStep) and step.max_tokens and not step.params:
                own = [] if earlier else [step.variable]
                given = filter(
                    None, own if step.aside or step.when or step.on_error == "keep" else [*own, _LAST]
                )
                names |= dict.fromkeys(given, _Reply(step.max_tokens * _TOKENS_WHEN_SENT_BACK))
        return total

    def _of_step(self, step: Step, names: dict[str, Any]) -> _Range:
        inside = {
            name: value
            for name, value in names.items()
            if name not in (*variables_of(step.children()), _LAST)
        }
        match step:
            case PromptStep() if not (
                step.tools or step.thread or step.earlier or step.attach or step.compact
            ):
                return self._of_prompt(step, names)
            case RepeatStep():
                judging = self._by_context([step], names).times(
                    0, len(self._voices[id(step)]) * _ASKS_FOR_JSON
                )
                body = self.of_steps(step.children(), inside) + judging
                return body.times(
                    step.repeat.cap
                    if step.repeat.times and not self._may_have_ended and not step.repeat.patience
                    else 1,
                    step.repeat.cap,
                )
            case ForEachStep() if (items := self._items_of(step) or _inner_list(step, names)) is not None:
                named = list(filter(None, ("item", step.for_each.item_as)))
                return sum(
                    (self.of_steps(step.children(), inside | dict.fromkeys(named, item)) for item in items),
                    _Range(),
                )
            case ParallelStep():
                return sum((self.of_steps([each], dict(names)) for each in step.children()), _Range())
            case IfStep():
                sides = [self.of_steps(side, dict(names)) for side in (step.then, step.else_)]
                return _Range(min(side.least for side in sides), max(side.most for side in sides))
        inner = list(with_inner_steps([step]))
        self._may_have_ended |= any(each.kind in _CAN_END_A_RUN or functions_of(each) for each in inner)
        if (calls := most_calls_of(step)) is None or any(
            compact_of(each) or functions_of(each) for each in inner
        ):
            return _Range(0, math.inf)
        repeats = math.prod(1 + (each.retries or 0) for each in inner[1:])
        return self._by_context(inner, {} if inner[1:] else names).times(0, calls * repeats * _ASKS_FOR_JSON)

    def _of_prompt(self, step: PromptStep, names: dict[str, Any]) -> _Range:
        template, is_json = f"{step.system or ''}\n{step.prompt}", step.json_ or step.schema_ is not None
        fewest, most = _tokens_in(template, names)
        most += _AROUND_A_PROMPT + (1000 + 8 * len(str(step.schema_)) if is_json else 0)
        voice = self._voices[id(step)][0]
        if is_json:  # A repair sends the reply back, with what is wrong in it.
            most += (_ASKS_FOR_JSON - 1) * (1000 + _TOKENS_WHEN_SENT_BACK * (voice.max_tokens or math.inf))
        return self._of_call(voice, names, fewest, most).times(1, _ASKS_FOR_JSON if is_json else 1)

    def _by_context(self, steps: Iterable[Step], names: dict[str, Any]) -> _Range:
        """One call by the dearest of these steps' models, with a prompt of any size."""
        calls = (
            self._of_call(voice, names, 0, math.inf) for step in steps for voice in self._voices[id(step)]
        )
        return _Range(0, max((call.most for call in calls), default=0))

    def _of_call(self, voice: ModelOptions, names: dict[str, Any], fewest: int, most: float) -> _Range:
        submission, ranges = self._new.submission, []
        for written in [submission.model] if submission.model else (voice.model, *voice.fallback):
            if (model := _rendered(written or "", names)) is None:
                return _Range(0, math.inf)
            model = model.strip() or submission.default_model or self._settings.default_model
            # Sizes are rounded outwards to two digits, so that many items share a price.
            sizes = (
                int(Context(2, ROUND_DOWN).create_decimal(fewest)),
                float(Context(2, ROUND_UP).create_decimal(most)),
            )
            ranges.append(self._price(model, id(voice), *sizes))
        return _Range(min(each.least for each in ranges), max(each.most for each in ranges))

    def _price_of(self, model: str, voice_id: int, fewest: int, most: float) -> _Range:
        voice = self._options[voice_id]
        try:
            route = route_for(model, self._settings, written_for_chat=voice.is_written_for_chat)
        except StepError:
            return _Range(math.nan, math.inf)
        return _Range(self._least(route, voice, fewest), _most(route, voice, most))

    def _least(self, route: ModelRoute, voice: ModelOptions, tokens: int) -> float:
        economy = self._new.economy
        way = cheaper_way(route, voice.params, self._settings) if economy and economy.seconds else None
        terms = with_way({**terms_of(voice.params), **TERMS_OF.get(way or "", {})}, way)
        # Some providers read a prompt from their cache unasked, even a short one.
        usage = Usage(input_tokens=tokens, cached_tokens=tokens, output_tokens=1)
        return charge.picodollars if (charge := charge_for(usage, route, terms=terms)) else math.nan


def _inner_list(step: ForEachStep, names: Mapping[str, Any]) -> list[Any] | None:
    known = {name: value for name, value in names.items() if not isinstance(value, _Reply)}
    with suppress(StepError):
        return known_list(step.for_each.over, known) if step.for_each.over else None
    return None


def _most(route: ModelRoute, voice: ModelOptions, tokens: float) -> float:
    context = listed_context(route) or math.inf
    has_limit = not (
        route.traits.reasons_past_its_limit or any(name.startswith("max_") for name in voice.params)
    )
    read, written = min(tokens, context), (has_limit and voice.max_tokens) or context
    if math.isinf(read + written) or voice.params.keys() & {"n", "tools", "web_search_options"}:
        return math.inf
    ceiling = ceiling_for(int(read), route, terms_of(voice.params))
    return ceiling.fixed + ceiling.per_output_token * written if ceiling else math.inf


def _tokens_in(template: str, names: Mapping[str, Any]) -> tuple[int, float]:
    """The fewest and the most tokens that a template can give."""
    replies = {name: value for name in root_reads(template) if isinstance(value := names.get(name), _Reply)}
    marks = {name: f"\0{name}\0" for name in replies}
    plain = all(
        len(re.findall(rf"\b{name}\b", " ".join(_TAGS.findall(template))))
        == len(re.findall(rf"{{{{ *{name} *}}}}", template))
        for name in replies
    )
    if not plain or (text := _rendered(template, {**names, **marks})) is None:
        return 0, math.inf
    fewest = min(len(text.split()), len(text) // _MOST_CHARACTERS_A_TOKEN)
    return fewest, len(text.encode(errors="replace")) + sum(
        text.count(marks[name]) * each.most_tokens for name, each in replies.items()
    )


def _rendered(template: str, names: Mapping[str, Any]) -> str | None:
    if all(name in names and not isinstance(names[name], _Reply) for name in root_reads(template)):
        with suppress(StepError):
            return render(template, names)
    return None
