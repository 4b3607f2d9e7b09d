"""How much of a run's id a command needs."""

import pytest

from support import ONE_PROMPT


@pytest.mark.long
def test_changing_a_run_takes_four_characters_of_a_generated_id(cli, client):
    run = client.start(ONE_PROMPT)
    assert run.id in cli("cancel", run.id[:3], status=2).stderr
    assert cli.json("status", run.id[:2])["ended_at"] is None
    assert cli.json("cancel", run.id[:4])["status"] == "cancelled"
