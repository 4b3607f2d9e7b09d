"""The hand-written loop, on Temporal's dev server as it comes."""

from benchmarks.contenders import with_by_hand


class Contender(with_by_hand.Contender):
    tuning = ()
