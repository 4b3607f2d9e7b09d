"""Rondel with `RONDEL_TURNS=local`."""

from benchmarks.contenders import with_rondel


class Contender(with_rondel.Contender):
    turns = "local"
