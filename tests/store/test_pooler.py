"""PostgreSQL behind PgBouncer in transaction mode, where each transaction may get another session."""

import gc

import psycopg
import pytest

from rondel import Client
from servers import pgbouncer
from support import echo, flow

pytestmark = pytest.mark.team

ITEMS = [str(number) for number in range(20)]
BATCH = flow({"for_each": {"over": ITEMS, "concurrency": 8, "steps": [{"prompt": "{{ item }}"}]}})


@pytest.fixture
def rondel_env(rondel_env, postgres, monkeypatch):
    with pgbouncer(postgres) as pooled:
        url = rondel_env["RONDEL_DATABASE_URL"].replace(postgres.url, pooled)
        monkeypatch.setenv("RONDEL_DATABASE_URL", url)
        yield rondel_env | {"RONDEL_DATABASE_URL": url}


def notifications_in_memory():
    gc.collect()
    return sum(type(each) is psycopg.Notify for each in gc.get_objects())


@pytest.mark.long
def test_a_batch_runs_through_a_pooler(cli, model):
    model.script(echo)
    assert cli.json("run", cli.file(BATCH))["output"] == ITEMS


def test_notifications_that_a_pooler_misdelivers_do_not_pile_up(rondel_env, model):
    """A `LISTEN` stays with its session, so they go to whichever connection borrows that next."""
    model.script(echo)
    left_by_other_tests = notifications_in_memory()
    with Client(worker=True) as client:
        client.start(BATCH).result(timeout=90)
        held = notifications_in_memory() - left_by_other_tests
    assert held <= 1  # The listener's latest.
