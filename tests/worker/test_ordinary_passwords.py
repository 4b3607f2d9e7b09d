"""A real secret is withheld, and an ordinary word is left alone."""

from pathlib import Path

from rondel import Client
from rondel.testing import Reply
from support import echo, flow


def read_by_a_model(model, text):
    Path("settings.txt").write_text(text)
    model.script(Reply(tool_calls=[("read_file", {"path": "settings.txt"})]), echo)
    with Client() as client:
        return client.run(flow({"prompt": "Read it", "tools": ["read_file"]})).output


def test_a_password_that_is_an_ordinary_word_leaves_files_and_output_alone(rondel_env, model, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    text = "postgresql://postgres@localhost/shop"
    assert read_by_a_model(model, text) == text
    with Client() as client:
        assert client.run(flow({"shell": "cat settings.txt", "as_text": True})).output == text


def test_a_true_secret_in_a_file_does_not_reach_the_model(rondel_env, model, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "x9Kq-27vTz-mm41")
    assert read_by_a_model(model, "password: x9Kq-27vTz-mm41") == "password: [redacted]"


def test_a_command_does_not_get_a_webhooks_secret(config, monkeypatch):
    config('[notify.shop]\nurl_env = "SHOP_HOOK"\nsecret_env = "SHOP_SIGNING"\n')
    monkeypatch.setenv("SHOP_SIGNING", "whsec_c2lnbmluZy1rZXktZm9yLXRlc3Rz")
    monkeypatch.setenv("SHOP_TOKEN", "the-users-own-t0ken-4")
    command = 'echo "${SHOP_SIGNING:+signing} ${SHOP_TOKEN:+token}"'
    with Client() as client:
        assert client.run(flow({"shell": command, "as_text": True})).output.split() == ["token"]
