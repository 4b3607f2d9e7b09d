"""The demo's model: scripted replies behind a real endpoint, so every other part runs as it always does."""

from __future__ import annotations

import json
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from rondel_core.settings import Config, Price, Provider
from rondel_core.submission import Submission

if TYPE_CHECKING:
    from rondel.testing import Reply, Request

FLOW = Path(__file__).with_name("flow.yaml")

_PROVIDER = "scripted"
MODEL = f"{_PROVIDER}/demo"
_PRETEND_PRICE = {"input": Decimal("0.15"), "output": Decimal("0.60")}
_DRAFTS = (
    (
        "A high-quality kettle for all of your hot water needs.",
        4,
        "It could be any kettle. Say what is different.",
    ),
    (
        "The kettle that boils just one cup, so you save time and energy.",
        7,
        "The right idea. Cut it by half.",
    ),
    ("One cup. No waiting. No waste.", 9, "Ship it."),
)


def is_demo(submission: Submission) -> bool:
    return submission.flow.get("model") == MODEL


def with_demo_provider(submission: Submission, config: Config, helpers: ExitStack) -> Config:
    """For the demo's flow, start its model and name it as a provider. So the demo can be resumed too."""
    if not is_demo(submission) or _PROVIDER in config.providers:
        return config
    from rondel.testing import ScriptedModel

    provider = Provider(base_url=helpers.enter_context(ScriptedModel(_answer)).url)
    prices = config.prices | {MODEL: Price(**_PRETEND_PRICE)}
    return config.model_copy(update={"providers": config.providers | {_PROVIDER: provider}, "prices": prices})


def _answer(request: Request) -> Reply:
    from rondel.testing import Reply

    seen = next((number for number, (draft, _, _) in enumerate(_DRAFTS) if draft in request.prompt), -1)
    if request.prompt.startswith("Score"):
        return Reply(json.dumps({"score": _DRAFTS[seen][1], "advice": _DRAFTS[seen][2]}), delay=0.35)
    return Reply(_DRAFTS[min(seen + 1, len(_DRAFTS) - 1)][0], delay=0.35)
