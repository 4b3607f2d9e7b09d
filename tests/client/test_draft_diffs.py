"""What changed between two drafts."""

import json

import pytest

from support import flow


def drafts(*texts):
    return flow({"repeat": {"times": len(texts), "steps": [{"set": "input[iteration - 1]"}]}}), texts


def changes_between(client, old, new):
    diff = client.get(client.run(*drafts(old, new)).id).diff(1, 2)
    return [(change.kind, change.text) for change in diff.changes if change.kind != "same"]


def test_one_changed_word_is_one_word_though_it_comes_again_later(client):
    clause = "The tenant {} keep the garden tidy and the gutters clear of leaves. "
    old, new = clause.format("should") * 7, clause.format("must") + clause.format("should") * 6
    assert changes_between(client, old, new) == [("removed", "should"), ("added", "must")]


@pytest.mark.timeout(100)
def test_long_indented_json_is_compared_in_reasonable_time(client):
    old = json.dumps([{"id": number, "tags": ["a", "b"], "ok": True} for number in range(440)], indent=2)
    assert changes_between(client, old, old.replace(": 220,", ": -1,")) == [
        ("removed", "220,"),
        ("added", "-1,"),
    ]
