"""An input is read as its declared type."""

import pytest

from rondel import InputError
from support import flow

PUBLISHING = flow({"id": "sent", "set": "'published'", "when": "publish"}, inputs=["publish"])


def test_validate_warns_of_an_untyped_input_that_is_used_as_a_condition(client):
    assert [each.code for each in client.validate(PUBLISHING).warnings] == ["UNTYPED_INPUT"]
    assert client.validate(PUBLISHING | {"types": {"publish": "boolean"}}).warnings == []


@pytest.mark.long
def test_var_is_read_as_the_declared_type(cli):
    types = {"publish": "boolean", "count": "integer", "zip": "string", "tags": ["string"]}
    source = cli.file(flow({"set": "[publish, count, zip, tags]"}, inputs=list(types), types=types))
    given = ("--var=publish=false", "--var=count=3", "--var=zip=10115", '--var=tags=["a"]')
    assert cli.json("run", source, *given)["output"] == [False, 3, "10115", ["a"]]


@pytest.mark.parametrize(("given", "output"), [("false", None), ("No", None), ("true", "published")])
def test_a_step_runs_only_if_its_boolean_input_is_true(client, given, output):
    typed = PUBLISHING | {"types": {"publish": "boolean"}}
    assert client.run(typed, variables={"publish": given}).output == output


def test_a_value_of_the_wrong_type_starts_nothing(client):
    with pytest.raises(InputError, match='`publish` takes true or false, but got "maybe"'):
        client.run(PUBLISHING | {"types": {"publish": "boolean"}}, variables={"publish": "maybe"})
    assert client.list() == []
