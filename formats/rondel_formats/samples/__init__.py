"""The flows that ship with Rondel."""

from pathlib import Path

DEMO = Path(__file__).with_name("demo.yaml")
STARTER = Path(__file__).with_name("starter.yaml")
