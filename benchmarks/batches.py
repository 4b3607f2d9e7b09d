"""Large batches: reading a page of results, submitting a folder, and refusing a workbook."""

from __future__ import annotations

import json
import os
import subprocess
import time
from pathlib import Path

import psutil
import xlsxwriter

from benchmarks.large_stores import finished_batch
from benchmarks.rig import MODEL, RONDEL, Rig, spread
from rondel import Client


def sizes(rig: Rig) -> None:
    """a page of items, the memory to submit a folder, and the time to refuse a workbook"""
    with Client(env=rig.env) as client:
        for count in (5000, 50_000):
            run, times = finished_batch(rig, client, f"batch-{count}", count), []
            for _ in range(rig.repeats):
                began = time.perf_counter()
                assert len(run.items(after=count - 200, limit=100)) == 100
                times.append((time.perf_counter() - began) * 1000)
            print(f"  100 of {count:,} items, ms  {spread(times)}")
    (rig.folder / "docs").mkdir()
    for size in (1000, 40_000):
        for number in range(10_000):
            (rig.folder / f"docs/{number}.txt").write_text(os.urandom(size // 2).hex())
        status, seconds, megabytes = _start(rig, files="docs")
        assert status == 0
        print(f"  10,000 files of {size // 1000} KB: {seconds:.1f} s, {megabytes:.0f} MB")
    for rows in (110_000, 300_000):
        _write_workbook(rig.folder / "big.xlsx", rows)
        status, seconds, _ = _start(rig, file="big.xlsx")
        assert status == 2
        print(f"  a workbook of {rows * 20:,} cells is refused in {seconds:.1f} s")


def _start(rig: Rig, **source: str) -> tuple[int, float, float]:
    """The exit status of `rondel start`, its seconds, and the most memory that it held."""
    flow = {"model": MODEL, "steps": [{"for_each": source | {"steps": [{"prompt": "{{ item }}"}]}}]}
    (rig.folder / "flow.json").write_text(json.dumps(flow))
    began, quiet = time.monotonic(), subprocess.DEVNULL
    command = [*RONDEL, "start", "flow.json"]
    process = psutil.Popen(command, env=os.environ | rig.env, cwd=rig.folder, stdout=quiet, stderr=quiet)
    most = 0
    while process.poll() is None:
        most = max(most, process.memory_info().rss)
        time.sleep(0.05)
    return process.returncode, time.monotonic() - began, most / 1e6


def _write_workbook(path: Path, rows: int) -> None:
    with xlsxwriter.Workbook(path, {"constant_memory": True}) as book:
        sheet = book.add_worksheet()
        for row in range(rows):
            sheet.write_row(row, 0, range(20))
