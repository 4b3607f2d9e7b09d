"""Building a turn's request from the stored flow and values."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.protocols.request import ModelRequest, Question
from rondel_activities.turns.judging import VERDICT_SCHEMA, judge_prompts
from rondel_core import limits
from rondel_core.config.providers import route_for
from rondel_core.config.settings import Settings
from rondel_core.errors import StepError
from rondel_core.flow.model import PromptStep, Step, TalkStep
from rondel_core.flow.parts import Judged
from rondel_core.languages.schemas import Schema, full_schema
from rondel_core.languages.templates import render, template_reads
from rondel_core.messages import refs
from rondel_core.messages.conversation import Entry, append_entry, messages_for
from rondel_core.messages.refs import NewValues
from rondel_core.messages.tasks import TurnTask
from rondel_store.coordination import claims
from rondel_store.runs import steers
from rondel_store.runs.values import Values


def build_request(task: TurnTask, run: StoredRun, stored: Values, settings: Settings) -> ModelRequest:
    step, options, new = run.step(task.node), run.speaker(task), NewValues()
    thread_variable = step.thread if isinstance(step, PromptStep) else None
    names = run.variables(stored, task.names)
    question = _question(task, run, step, names)
    thread = task.thread or task.base or _head_of(task.names.get(thread_variable or ""), thread_variable)
    entries = list(stored.conversation(thread))
    added = (
        [Entry("user", _checked_prompt(question.prompt))]
        if question.prompt is not None and not task.thread
        else []
    )
    for key in steers.at(stored.tx, task.run, task.address):
        added.append(Entry("user", f"A note from the person running this: {stored.resolve(key)}"))
    for call, result in zip(
        entries[-1].tool_calls if task.tool_results else (), task.tool_results, strict=True
    ):
        added.append(Entry("tool", stored.resolve(result), tool_call_id=call["id"]))
    for entry in added:
        thread = append_entry(new, thread, entry)
    assert thread is not None
    written = [render(each or "", names).strip() for each in (options.model, *options.fallback)]
    models = [run.submission.model] if run.submission.model else written
    model = models[claims.get(stored.tx, task.run, task.address).failures % len(models) if models[1:] else 0]
    window = (
        None
        if task.role != "step"
        else step.talk.window
        if isinstance(step, TalkStep)
        else getattr(step, "window", None)
    )
    route = route_for(model or run.submission.default_model or settings.default_model, settings)
    route.require_usable()
    tools = [
        {"type": "function", "function": {"name": name, **(function.describe() if function.describe else {})}}
        for name, function in (run.tools(task.node, task.party) if task.role == "step" else {}).items()
    ]
    recipe = {
        # As the flow wrote it, so that a fork with another `--model` still finds the turns that it shares.
        "model": written[0],
        "system": new.add(question.system),
        "thread": thread,
        "party": task.party,
        **options.model_dump(exclude={"model", "fallback"}, exclude_defaults=True),
        **({"window": window} if window else {}),
        **({"tools": new.add(tools)} if tools else {}),
    }
    return ModelRequest(
        question,
        route,
        options,
        messages_for(question.system, entries + added, task.party, window),
        thread,
        thread_variable,
        new.add(entries[0].text if question.prompt is None else question.prompt),
        new.add(recipe),
        new,
        tools,
        bool(tools) and task.rounds < run.tool_options(task.node, task.party).max_tool_rounds,
        len(models),
        run.submission.model is None
        and any(name.partition(".")[0] == "item" for name in template_reads(options.model)),
    )


def _question(task: TurnTask, run: StoredRun, step: Step, names: dict[str, Any]) -> Question:
    if task.role == "judge":
        condition = step.conditions()[task.position]
        assert isinstance(condition, Judged)
        if condition.judge.ask is not None:
            return Question("judge", "", render(condition.judge.ask, names), "yes_no")
        system, prompt = judge_prompts(condition.judge, names)
        return Question(
            "judge", _joined(system, _json_instruction(VERDICT_SCHEMA)), prompt, "verdict", VERDICT_SCHEMA
        )
    if isinstance(step, TalkStep):
        party = step.talk.parties[task.party or 0]
        system = _joined(render(step.talk.instructions or "", names), render(party.instructions or "", names))
        return Question(step.label, system, speaker=party.name, retries=step.retries)
    assert isinstance(step, PromptStep)
    schema = None if step.schema_ is None else _schema(json.dumps(step.schema_))
    wants_json = step.json_ or schema is not None
    # Some endpoints ignore `response_format` without a word, so the prompt says it too.
    system = _joined(render(step.system or "", names), _json_instruction(schema) if wants_json else "")
    parse = run.function(step.parser).parse if step.parser else None
    prompt = render(step.prompt, names)
    return Question(
        step.label,
        system,
        prompt,
        "json" if wants_json else "text",
        schema,
        parse,
        None,
        step.timeout,
        step.retries,
    )


def _head_of(ref: refs.Ref, name: str | None) -> str | None:
    if ref is not None and not (isinstance(ref, list) and ref[0] == refs.THREAD):
        raise StepError(
            f"`thread` names `{name}`, which holds something other than a conversation.", code="NOT_A_THREAD"
        )
    return None if ref is None else str(ref[1])


def _joined(*parts: str) -> str:
    return "\n\n".join(part.rstrip("\n") for part in parts if part.strip())


def _checked_prompt(prompt: str) -> str:
    if not prompt.strip():
        raise StepError(
            "The prompt rendered as nothing. Check that its variables have values.", code="EMPTY_PROMPT"
        )
    if len(prompt) > limits.VALUE_BYTES:
        raise StepError(
            f"The prompt is over the limit of {limits.VALUE_BYTES // limits.MEGABYTE} MB.",
            code="LIMIT_EXCEEDED",
        )
    return prompt


def _json_instruction(schema: Schema | None) -> str:
    if schema is None:
        return "Reply with JSON and nothing else."
    return f"Reply with JSON and nothing else. It must fit this JSON Schema: {json.dumps(schema, ensure_ascii=False)}"


@lru_cache(maxsize=512)
def _schema(written: str) -> dict[str, Any]:
    return full_schema(json.loads(written))
