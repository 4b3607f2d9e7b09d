"""The hand-written loop, with the event loop and the HTTP library that Rondel uses. This shows what the ledger costs."""

from openai import DefaultAioHttpClient

from benchmarks.contenders import with_by_hand


class Contender(with_by_hand.Contender):
    http_client = DefaultAioHttpClient
