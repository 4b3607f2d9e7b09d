from functools import partial

import pytest

from rondel_core.languages.schemas import full_schema, misfit, strict_form
from rondel_core.replies.parsing import UnreadableError, after_thinking, read_json, split_reasoning

SCORE = partial(misfit, full_schema({"score": "integer"}))


@pytest.mark.parametrize(
    "reply",
    [
        '{"score": 8}',
        '```json\n{"score": 8}\n```',
        'Here it is: {"score": 8}. Thanks [1].',
        'Using {name} and {"other": 1}:\n```\n{"score": 8}\n```\nDone.',
        '\ufeff{"score": 8}',
    ],
)
def test_json_is_found(reply):
    assert read_json(reply, SCORE) == {"score": 8}


@pytest.mark.parametrize(
    "reply",
    [
        *("Yes, but no", '{"score": "8/10"}', '{"score": NaN}', '{"score": true}', '{"score": 8'),
        'Like {"score": 0}; mine is {"score": 8}',
        '{"review": oops, "inner": {"score": 8}}',
        "[" * 100_000,
    ],
    ids=lambda reply: reply[:30],
)
def test_doubtful_json_is_unreadable(reply):
    with pytest.raises(UnreadableError):
        read_json(reply, SCORE)


@pytest.mark.parametrize(
    ("reply", "parts"),
    [
        ("<think>a</think>\n\nb", ("b", "a")),
        ("a\n</think>\nb", ("b", "a")),
        ("<think>never closed", ("", "never closed")),
        ("Use the <think> tag.", ("Use the <think> tag.", "")),
    ],
)
def test_reasoning_is_kept_apart(reply, parts):
    assert split_reasoning(reply) == parts


def test_short_schemas():
    schema = full_schema({"type": "string", "tags": ["string"], "mood": ["good", "bad"], "note": "string?"})
    assert misfit(schema, {"type": "x", "tags": ["a"], "mood": "bad", "extra": 1}) is None
    assert "$.mood" in misfit(schema, {"type": "x", "tags": [], "mood": "fine"})
    assert full_schema({"type": "string"}) == {"type": "string"}
    assert full_schema({"type": "string", "title": "string"})["required"] == ["type", "title"]


def test_strict_mode_is_asked_for_only_where_it_changes_nothing():
    assert (
        strict_form(full_schema({"a": {"b": "integer"}}))["properties"]["a"]["additionalProperties"] is False
    )
    assert strict_form(full_schema({"a": "string?"})) is None
    assert strict_form(full_schema({"a": "object"})) is None


@pytest.mark.parametrize(
    "schema", [{"a": "integr"}, {"$ref": "other.json"}, {"type": "object", "required": 3}, {}]
)
def test_unusable_schemas_are_refused(schema):
    with pytest.raises(ValueError, match=r"not a type|not a place|not valid"):
        full_schema(schema)


@pytest.mark.parametrize(
    ("start", "answer"),
    [("<thi", ""), ("<think>plan", ""), ("<think>plan</think>\nHi", "Hi"), ("<b>Hi", "<b>Hi")],
)
def test_reasoning_in_tags_is_no_part_of_the_answer_so_far(start, answer):
    assert after_thinking(start) == answer
