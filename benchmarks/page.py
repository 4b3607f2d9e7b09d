"""How long the web page takes to open over a large store, in Chromium."""

from __future__ import annotations

import shutil
import time

from playwright.sync_api import sync_playwright

from benchmarks.large_stores import copy_run, finished_batch
from benchmarks.rig import MODEL, Rig, chain_of, spread
from rondel import Client

_RUNS, _TURNS, _ITEMS, _TRIES = 10_000, 5000, 10_000, 500
_VIEWS = {
    f"the list of {_RUNS:,} runs": ("#/", "tbody tr:nth-child(20)"),
    f"a run of {_TURNS:,} turns": ("#/runs/long", "svg.chart"),
    "its timeline": ("#/runs/long/timeline", ".turn .text"),
    "its ledger": ("#/runs/long/ledger", "tbody tr:nth-child(20)"),
    f"the items of a batch of {_ITEMS:,}": ("#/runs/batch/items", "tbody tr:nth-child(20)"),
    "one of those items": ("#/runs/batch/items/7000", "main:has(.draft):has(.turns .text)"),
    f"a run of {_TRIES} tries": ("#/runs/tries", "main:has(.dot):has(.try .diff)"),
}


def opening(rig: Rig) -> None:
    """from a blank tab until the view is on the screen, in seconds"""
    with Client(env=rig.env) as client:
        assert client.run(chain_of(_TURNS), id="long").turns == _TURNS
        client.run(chain_of(6), id="short")
        finished_batch(rig, client, "batch", _ITEMS)
        search = {
            "start": "input",
            "propose": [{"prompt": "Another"}],
            "measure": [{"id": "found", "set": "draft.indexOf('f')"}],
            "maximize": "found",
            "candidates": 10,
            "max_iterations": _TRIES // 10,
        }
        client.run({"model": MODEL, "steps": [{"optimize": search}]}, "A first draft", id="tries")
    copy_run(rig, "short", _RUNS - 4)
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
