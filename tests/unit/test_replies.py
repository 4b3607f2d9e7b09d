from functools import partial

import pytest

from rondel_core.markers import has_marker, is_bare_marker
from rondel_core.replies import UnreadableError, read_json, split_reasoning
from rondel_core.schemas import full_schema, misfit, strict_form

SCORE = partial(misfit, full_schema({"score": "integer"}))


@pytest.mark.parametrize(
    "reply",
    [
        *(
            "DONE",
            "**DONE**",
            "## DONE",
            "All fixed. DONE.",
            "Verdict: DONE",
            "DONE: nothing to add",
            "DONE!",
        ),
        *(
            "A draft.\n\nDONE\n",
            "DONE\n\nIt reads well.",
            "**Verdict:** DONE",
            "No issues remain. DONE",
            "✅ DONE",
        ),
        *(
            "<think>not yet? yes</think>\nDONE",
            "DONE: no changes needed",
            "Text.\n---\n_DONE_",
            "DONE. Nice work.",
        ),
        "Never look back\nDONE",
    ],
)
def test_a_marker_that_is_given_passes(reply):
    assert has_marker(reply, "DONE")


@pytest.mark.parametrize(
    "reply",
    [
        *(
            "NOT DONE",
            "Two tests fail, so I am holding back DONE",
            "I cannot say: DONE",
            "UNDONE",
            "done",
            "DONE?",
        ),
        *('You told me to say "DONE"', '"DONE"', "> DONE", "```\nDONE\n```", "Fix it.\n```\nDONE", "`DONE`"),
        *(
            "<think>DONE</think>More work.",
            "Start.\nDONE\nMore to do.",
            "DONE: no",
            "DONE: not yet",
            "NOT_DONE",
        ),
        *(
            "I can't say:\nDONE",
            "This is NOT\nDONE",
            "Not... DONE",
            "When it is right I will say: DONE",
            "~~DONE~~",
        ),
        *(
            "DONE, but the tests fail",
            "Status: not DONE",
            "DONE is what I will say later.",
            "",
            "DONE\nNo, NOT DONE",
        ),
    ],
)
def test_a_marker_that_is_only_mentioned_does_not(reply):
    assert not has_marker(reply, "DONE")


@pytest.mark.parametrize(
    "marker", ["<promise>COMPLETE</promise>", "[OK]", "SHIP IT", "VERDICT: DONE", "完成"]
)
def test_any_marker_works(marker):
    assert has_marker(f"Fine.\n{marker}", marker)
    assert not has_marker(f"It is not {marker}", marker)


@pytest.mark.parametrize(
    ("reply", "bare"),
    [
        ("DONE", True),
        ("**DONE.**\n", True),
        ("Verdict: DONE", True),
        ("A tagline.\nDONE", False),
        ("Boil less. DONE", False),
    ],
)
def test_bare_markers(reply, bare):
    assert is_bare_marker(reply, "DONE") is bare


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
