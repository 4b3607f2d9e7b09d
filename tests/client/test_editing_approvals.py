import pytest

from rondel import InputError
from support import echo, eventually, flow

EDITED = flow(
    {"id": "draft", "prompt": "Teh draft"},
    {"id": "check", "approval": "Send it?", "edit": "draft"},
    {"prompt": "Send: {{ check.text }}"},
)


def waiting(client, model, source=EDITED):
    model.script(echo)
    run = client.start(source)
    eventually(lambda: run.status().approvals)
    return run


@pytest.mark.parametrize(
    ("text", "sent"), [(None, "Teh draft"), ("The {{ draft }}", "The {{ draft }}"), ("", "")]
)
def test_the_approvers_text_is_what_goes_on(text, sent, rondel_client, model):
    run = waiting(rondel_client, model)
    (asked,) = run.status().approvals
    assert asked.draft == "Teh draft"
    run.approve(text=text)
    assert run.result().output.strip() == f"Send: {sent}".strip()
    with pytest.raises(InputError, match="too late"):
        run.approve(request=asked.id, text="Another")


@pytest.mark.long
def test_an_editor_is_given_the_draft(rondel_client, model, cli):
    run = waiting(rondel_client, model)
    cli.but(VISUAL="false")("approve", run.id, "--edit", status=(1, 2))
    cli("approve", run.id, "--text", "", status=2)
    assert run.status().approvals
    cli.but(VISUAL="sed -i.old s/Teh/The/")("approve", run.id, "--edit")
    assert run.result().output == "Send: The draft"


def test_a_text_is_refused_where_it_would_be_ignored(rondel_client, model):
    run = waiting(rondel_client, model, flow({"approval": "Go?"}))
    with pytest.raises(InputError, match="no text to change"):
        run.approve(text="Mine")
    unread = rondel_client.validate(flow(*EDITED["steps"][:2], {"prompt": "Send: {{ draft }}"}))
    assert "Nothing reads `check.text`" in str(unread.warnings)
