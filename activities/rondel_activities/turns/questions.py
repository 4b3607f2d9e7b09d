"""What a step asks its model, with its templates rendered."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import lru_cache
from typing import Any

from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.protocols.request import Question
from rondel_activities.turns.judging import VERDICT_SCHEMA, files_for, judge_prompts, judged_by
from rondel_core.errors import StepError
from rondel_core.flow.model import JudgeStep, PromptStep, Step, TalkStep
from rondel_core.flow.parts import Judge, Judged
from rondel_core.languages.schemas import Schema, full_schema
from rondel_core.languages.templates import render
from rondel_core.messages.tasks import REASONS, REQUEST, TurnTask
from rondel_core.text import as_text


def question_of(task: TurnTask, run: StoredRun, step: Step, names: dict[str, Any]) -> Question:
    if task.role == "judge":
        condition = step.conditions()[task.position]
        assert isinstance(condition, Judged)
        question = _for_a_judge(condition.judge, _with_whole_request(names) if run.flow.open_scope else names)
        if not isinstance(step, JudgeStep):
            return question
        if step.judge.ask is None and not judged_by(step.judge, names).strip():
            message = "There is nothing to judge. Say what with `of`, or put the judge after the step that makes it."
            raise StepError(message, code="EMPTY_PROMPT")
        return replace(question, label=step.label, timeout=step.timeout, retries=step.retries, is_a_step=True)
    if isinstance(step, TalkStep):
        party = step.talk.parties[task.party or 0]
        system = _joined(render(step.talk.instructions or "", names), render(party.instructions or "", names))
        written = _joined(step.talk.instructions or "", party.instructions or "")
        return Question(
            step.label, system, speaker=party.name, retries=step.retries, templates=(written, None)
        )
    assert isinstance(step, PromptStep)
    schema = None if step.schema_ is None else _schema(json.dumps(step.schema_))
    wants_json = step.json_ or schema is not None
    # Some endpoints ignore `response_format` without a word, so the prompt says it too.
    system = _joined(render(step.system or "", names), _json_instruction(schema) if wants_json else "")
    parse = run.function(step.parser).parse if step.parser else None
    prompt = with_reasons(render(step.prompt, names), names)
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
        (step.system or "", step.prompt),
    )


def _for_a_judge(judge: Judge, names: dict[str, Any]) -> Question:
    if judge.ask is not None:
        return Question("judge", "", render(judge.ask, names), "yes_no", templates=("", judge.ask))
    system, prompt = judge_prompts(judge, names)
    return Question(
        "judge",
        _joined(system, _json_instruction(VERDICT_SCHEMA)),
        prompt,
        "verdict",
        VERDICT_SCHEMA,
        templates=(_joined(judge.instructions or "", *judge.criteria), None),
        files=files_for(judge, names),
    )


def with_reasons(prompt: str, names: dict[str, Any]) -> str:
    """Adds why the loop's last iteration did not pass, unless the prompt has already read that as `feedback`."""
    reasons = as_text(names.get(REASONS))
    if not reasons.strip() or names.get("feedback") == names[REASONS]:
        return prompt
    return _joined(prompt, f"Feedback on the last attempt:\n{reasons}")


def _with_whole_request(names: dict[str, Any]) -> dict[str, Any]:
    """Put the run's input before the request that a judge is shown, unless the request contains it already.

    An agent with a conversation is sent the input only once, so its later prompts do not state the task.
    """
    task, asked = as_text(names.get("input")), as_text(names.get(REQUEST))
    return names if task in asked else names | {REQUEST: _joined(task, asked)}


def _joined(*parts: str) -> str:
    return "\n\n".join(part.rstrip("\n") for part in parts if part.strip())


def _json_instruction(schema: Schema | None) -> str:
    if schema is None:
        return "Reply with JSON and nothing else."
    return f"Reply with JSON and nothing else. It must fit this JSON Schema: {json.dumps(schema, ensure_ascii=False)}"


@lru_cache(maxsize=512)
def _schema(written: str) -> dict[str, Any]:
    return full_schema(json.loads(written))
