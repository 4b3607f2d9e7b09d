"""Building a turn's request from the stored flow and values."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault
from rondel_activities.protocols.fields import marks_cache
from rondel_activities.protocols.origins import RollingDigest, for_route
from rondel_activities.protocols.provider_errors import how_to_choose
from rondel_activities.protocols.request import ModelRequest, Question
from rondel_activities.tools.long_results import READER
from rondel_activities.tools.offering import offered_tools
from rondel_activities.tools.results import as_entry
from rondel_activities.turns.cache_marks import with_marks
from rondel_activities.turns.image_limits import within_limits
from rondel_activities.turns.judging import for_a_judge
from rondel_activities.turns.questions import question_of
from rondel_activities.turns.shared_prefixes import sharing_of
from rondel_activities.turns.summary_request import summary_request
from rondel_core import limits
from rondel_core.billing.price_list import listed_context
from rondel_core.compaction.fitting import Fit
from rondel_core.compaction.view import LONGEST_RESULT, READ_RESULT, in_view, with_previews
from rondel_core.config.providers import ModelRoute, route_for
from rondel_core.config.settings import Settings
from rondel_core.errors import StepError
from rondel_core.flow.model import PromptStep, Step, TalkStep
from rondel_core.flow.parts import Compact, ToolOptions, as_list
from rondel_core.flow.queries import compact_of
from rondel_core.languages.expressions import evaluate
from rondel_core.languages.templates import render, root_reads
from rondel_core.messages import refs
from rondel_core.messages.conversation import (
    STEER_OPENING,
    Attachment,
    Entry,
    append_entry,
    entry_from,
    in_window,
    messages_for,
    window_within,
)
from rondel_core.messages.refs import NewValues
from rondel_core.messages.tasks import ATTACHED, LISTED, TurnTask
from rondel_core.planning.constant_names import item_paths, shows_item_text
from rondel_core.text import as_text
from rondel_store.coordination import claims
from rondel_store.runs import runs, steers
from rondel_store.runs.values import Values


def build_request(task: TurnTask, run: StoredRun, stored: Values, settings: Settings) -> ModelRequest:
    step, options, new = run.step(task.node), run.speaker(task), NewValues()
    thread_variable = step.thread if isinstance(step, PromptStep) else None
    names = run.variables(stored, task.names)
    question = question_of(task, run, step, names)
    thread = task.thread or task.base or _head_of(task.names.get(thread_variable or ""), thread_variable)
    entries = list(stored.conversation(thread))
    earlier = _earlier(step, names) if task.role == "step" and not entries else []
    for entry in earlier + _new_entries(task, run, stored, question, entries):
        thread = append_entry(new, thread, entry)
        entries.append(entry)
    assert thread is not None

    compact = _compact_for(task, run, stored, entries)
    written = [render(each or "", names).strip() for each in (options.model, *options.fallback)]
    writer = (
        [render(compact.model, names).strip()] if task.compaction and compact and compact.model else written
    )
    models = [run.submission.model] if run.submission.model else writer
    model = models[claims.get(stored.tx, task.run, task.address).failures % len(models) if models[1:] else 0]
    route = route_for(
        model or run.submission.default_model or settings.default_model,
        settings,
        written_for_chat=options.is_written_for_chat,
    )
    route.require_usable()
    tool_options = run.tool_options(task.node, task.party) if task.role == "step" else ToolOptions()
    tools = [
        tool.for_model(name) for name, tool in offered_tools(run, tool_options, names.get(LISTED)).items()
    ]
    fit = None
    if compact:
        overhead = len(f"{question.system}{tools or ''}".encode(errors="replace"))
        limit = compact.tokens or listed_context(route)
        task_text = as_text(stored.resolve(run.submission.input))
        fit = Fit(
            entries, overhead, run.submission.model or written[0], limit, options.max_tokens or 0, task_text
        )
    longest = fit.longest_result if fit else LONGEST_RESULT
    shown = fit.shown if fit else with_previews(entries, longest)
    if shown is not entries and tools and all(tool["function"]["name"] != READ_RESULT for tool in tools):
        tools.append(READER)
    view = in_view(shown)
    window = _window(step, view) if task.role == "step" else None
    sent = in_window(view, window, with_question=True)
    messages, shared = messages_for(question.system, sent, task.party), None
    if marks_cache(route) and options.cache is not False and "cache_control" not in options.params:
        sharing = sharing_of(stored.tx, task, run, question, names, window and window + 1 - len(view))
        messages, shared = with_marks(messages, sharing, len(str(tools)))
    recipe = {
        # The model is named as the flow wrote it, so that a fork with another `--model` still finds the turns
        # that it shares with the original run.
        "model": written[0],
        "system": new.add(question.system),
        "thread": thread,
        "party": task.party,
        **options.model_dump(exclude={"model", "fallback", "cache"}, exclude_defaults=True),
        **({"window": window} if window else {}),
        **({"longest_result": longest} if shown is not entries else {}),
        **({"tools": new.add(tools)} if tools else {}),
        **({"with_question": True} if len(sent) > len(in_window(view, window, with_question=False)) else {}),
    }
    attached = [file for entry in sent if entry.role == "user" for file in entry.attachments]
    request = ModelRequest(
        question,
        route,
        options,
        for_route(messages, route, tools),
        thread,
        thread_variable,
        new.add(entries[0].text if question.prompt is None else for_a_judge(question.prompt, attached)),
        new.add(recipe),
        new,
        tools,
        bool(tools) and task.rounds < tool_options.most_rounds,
        len(models),
        run.submission.model is None and "item" in root_reads(options.model),
        _contents([file for entry in sent for file in entry.attachments], route, stored),
        shared and str(RollingDigest(route.base_url, route.model, tools, shared)),
        fit=fit,
        has_history=any(entry.role == "assistant" for entry in entries),
    )
    if task.compaction:
        return summary_request(request, task.compaction, stored.resolve(task.compaction.so_far) or "")
    return request


def _compact_for(task: TurnTask, run: StoredRun, stored: Values, entries: list[Entry]) -> Compact | None:
    if task.role != "step":
        return None
    if own := compact_of(run.step(task.node)):
        return own
    return Compact() if task.compaction or (entries[1:] and runs.compacts(stored.tx, task.run)) else None


def _window(step: Step, entries: list[Entry]) -> int | None:
    if isinstance(step, PromptStep):
        return min(filter(None, (step.window, window_within(entries, step.window_tokens))), default=None)
    return step.talk.window if isinstance(step, TalkStep) else None


def _earlier(step: Step, names: dict[str, Any]) -> list[Entry]:
    if not isinstance(step, PromptStep) or step.earlier is None:
        return []
    try:
        return [entry_from(message) for message in as_list(evaluate(step.earlier, names) or [])]
    except ValueError as error:
        raise StepError(f"The earlier messages cannot be sent: {error}.", code="WRONG_TYPE") from None


def _new_entries(
    task: TurnTask, run: StoredRun, stored: Values, question: Question, entries: list[Entry]
) -> list[Entry]:
    added = []
    if question.prompt is not None and not task.thread:
        files = _attachments(task, run, stored) if task.role == "step" else list(question.files)
        added.append(Entry("user", _checked_prompt(question.prompt), attachments=files))
    for call, result in zip(
        entries[-1].tool_calls if task.tool_results else (), task.tool_results, strict=True
    ):
        added.append(as_entry(stored.resolve(result), call["id"]))
    for key in steers.at(stored.tx, task.run, task.address):
        added.append(Entry("user", f"{STEER_OPENING}{stored.resolve(key)}"))
    # A file that the conversation already holds is not attached again, unless older messages may be dropped.
    held = {file["key"] for entry in entries for file in entry.attachments}
    keeps_all = not any(
        getattr(run.step(task.node), name, None) for name in ("window", "window_tokens", "compact")
    )
    if held and keeps_all and added and added[0].role == "user":
        again = [file for file in added[0].attachments if file["key"] not in held or file.get("after_text")]
        added[0] = replace(added[0], attachments=again)
    return added


def _attachments(task: TurnTask, run: StoredRun, stored: Values) -> list[Attachment]:
    step = run.step(task.node)
    assert isinstance(step, PromptStep)
    files: list[Attachment] = []
    own = item_paths(run.nesting[task.node]) if step.attach else []
    for position in range(len(step.attach)):
        key = run.submission.attached.get(f"{task.node}.{position}")
        files += _items_file(task, run, stored) if position in own else stored.resolve(key) or ()
    return [*files, *(stored.resolve(task.names.get(ATTACHED)) or ())]


def _items_file(task: TurnTask, run: StoredRun, stored: Values) -> list[Attachment]:
    *_, index = task.names["item"]
    found = stored.resolve([refs.ITEM, run.submission.attached_by_item[str(task.node)], index])
    if found is None and not shows_item_text(run.nesting[task.node]):
        found = "This item is a text file, which cannot be attached. Put {{ item.text }} in the prompt."
    if isinstance(found, str):
        raise Fault(found, "BAD_ATTACHMENT", "never")
    return [found] if found else []


def _contents(files: list[Attachment], route: ModelRoute, stored: Values) -> dict[str, str]:
    if route.provider == "anthropic" and route.protocol == "chat" and any("pages" in file for file in files):
        message = f"On Chat Completions, Anthropic drops a PDF without a word. To send it, {how_to_choose('messages', route)}"
        raise Fault(message, "BAD_ATTACHMENT", "never", of_run=True)
    contents = {file["key"]: stored.of_run(file.get("run")).resolve(file["key"]) for file in files}
    return within_limits(files, contents, route)


def _head_of(ref: refs.Ref, name: str | None) -> str | None:
    if ref is not None and not (isinstance(ref, list) and ref[0] == refs.THREAD):
        raise StepError(
            f"`thread` names `{name}`, which holds something other than a conversation.", code="NOT_A_THREAD"
        )
    return None if ref is None else str(ref[1])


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
