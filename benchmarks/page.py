"""How long the web page takes to open over a large store, in Chromium."""

from __future__ import annotations

import shutil
import time

from playwright.sync_api import sync_playwright

from benchmarks.large_stores import copy_run, finished_batch, finished_plan, finished_search
from benchmarks.rig import Rig, chain_of, spread
from rondel import Client

_RUNS, _TURNS, _ITEMS, _TASKS, _TRIES, _CASES = 10_000, 5000, 10_000, 200, 100, 1000
_VIEWS = {
    f"the list of {_RUNS:,} runs": ("#/", "tbody tr:nth-child(20)"),
    f"a run of {_TURNS:,} turns": ("#/runs/long", "svg.chart"),
    "its timeline": ("#/runs/long/timeline", ".turn .text"),
    "its ledger": ("#/runs/long/ledger", "tbody tr:nth-child(20)"),
    f"the items of a batch of {_ITEMS:,}": ("#/runs/batch/items", "tbody tr:nth-child(20)"),
    "one of those items": ("#/runs/batch/items/7000", "main:has(.draft):has(.turns .text)"),
    "the spread of their scores": ("#/runs/batch", ".counts"),
    f"a plan of {_TASKS} tasks": ("#/runs/plan", "main:has(.command):has(tbody tr:nth-child(100) .badge)"),
    "one of those tasks": ("#/runs/plan/items/150", "main:has(.patch):has(.turns .text)"),
    f"{_TRIES} tries on {_CASES:,} cases each": (
        "#/runs/tries",
        "main:has(.dot):has(.try .diff):has(.try .cases)",
    ),
}


def opening(rig: Rig) -> None:
    """from a blank tab until the view is on the screen, in seconds"""
    with Client(env=rig.env | {"RONDEL_TURNS": "local"}) as client:
        assert client.run(chain_of(_TURNS), id="long").turns == _TURNS
        client.run(chain_of(6), id="short")
        finished_batch(rig, client, "batch", _ITEMS)
        finished_plan(rig, client, "plan", _TASKS)
        finished_search(rig, client, "tries", _TRIES, _CASES)
    copy_run(rig, "short", _RUNS - 5)
    server = rig.server("serve", "--port", "0")
    assert server.stdout is not None
    link = server.stdout.readline().split()[1]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        for name, (place, shown) in _VIEWS.items():
            seconds = []
            for _ in range(rig.repeats):
                page.goto("about:blank")
                began = time.monotonic()
                page.goto(link + place, wait_until="commit")
                page.wait_for_function("shown => document.querySelector(shown)", arg=shown)
                seconds.append(time.monotonic() - began)
            print(f"  {name:<34}{spread(seconds, 2)}")
        browser.close()
