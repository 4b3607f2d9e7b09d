"""OpenAI's embeddings, which only users' own code asks for."""

from __future__ import annotations

from dataclasses import dataclass

from rondel_activities.protocols.completion import Chunk, Completion, count_in
from rondel_core.billing.usage import Usage


@dataclass
class Embeddings(Completion):
    def _count(self, chunk: Chunk) -> None:
        read = count_in(chunk.get("usage"), "prompt_tokens") or count_in(chunk.get("usage"), "total_tokens")
        self.usage = Usage(read, 0, 0, 0) if read else None

    def _read(self, chunk: Chunk) -> None:
        self.began, self.finish_reason, self.model = bool(chunk["data"]), "stop", chunk.get("model")
