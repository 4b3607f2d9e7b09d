"""A flow that would be paid for and give a wrong result in silence is refused before any call."""

import pytest

from rondel import InvalidFlowError
from support import flow

REVIEW = {"id": "review", "prompt": "Any problems?", "schema": {"problems": "boolean"}}
DRAFT, EDIT = {"id": "draft", "prompt": "Write."}, {"id": "ok", "approval": "Go?", "edit": "draft"}


@pytest.mark.parametrize(
    ("source", "variables", "said"),
    [
        (flow({"repeat": {"until": "!review.problms", "steps": [REVIEW]}}), {}, "Did you mean `problems`"),
        (
            flow({"prompt": "Post.", "when": "publish"}, inputs=["publish"]),
            {"publish": "false"},
            "publish: boolean",
        ),
        (flow({"prompt": "Summarise: {{ input }}"}), {}, "none was given"),
        (flow(DRAFT, EDIT, {"prompt": "Post {{ draft }}"}), {}, "read `ok.text`"),
        (flow(DRAFT, EDIT, {"set": "ok.text"}, {"prompt": "Post {{ draft }}"}), {}, "read `ok.text`"),
        (flow(DRAFT, EDIT, {"prompt": "Post {{ ok.text }}", "when": "ok"}), {}, "Write `ok.approved`"),
        (
            flow({"repeat": {"until": "tests", "steps": [{"id": "tests", "shell": "exit 1"}]}}),
            {},
            "Write `tests.ok`",
        ),
    ],
)
def test_it_is_refused_with_the_fix(source, variables, said, client):
    with pytest.raises(InvalidFlowError, match=said):
        client.dry_run(source, variables=variables)


@pytest.mark.parametrize(
    "source",
    [
        flow({"prompt": "Write about {{ input or 'tea' }}"}),
        flow({"prompt": "Mind this: {{ input }}", "when": "input"}),
        flow(DRAFT, EDIT, {"prompt": "Post {{ ok.text }}"}),
        flow(
            REVIEW | {"schema": {"type": "object", "properties": {"a": {"type": "string"}}}},
            {"set": "review.more"},
        ),
    ],
)
def test_a_flow_that_handles_the_case_is_not(source, client):
    assert "Nothing was sent" in client.dry_run(source).explanation
