"""OpenAI's and Anthropic's batch APIs, behind one interface. Every method can raise a `ProviderError`."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import IO, Any

from rondel_activities.batching.books import Books
from rondel_activities.protocols.completion import Completion
from rondel_activities.protocols.registry import PROTOCOLS
from rondel_activities.protocols.stored_reply import as_answer
from rondel_activities.protocols.transport import Endpoint
from rondel_store.billing.batches import BatchRow, Ending

_SECONDS_TO_ASK, _SECONDS_TO_SEND = 60, 30 * 60
_CLOCKS_MAY_DIFFER = 3600
_BLOCK = 64 * 1024
_STATUS_OF_ERROR = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
}


@dataclass(frozen=True)
class Ended:
    ending: Ending
    answered: int
    """How many requests the provider says that it answered, and so bills."""
    results: list[str]
    """The paths from which the results can be fetched."""
    refusal: str = ""
    """Why the whole batch failed."""
    is_too_large: bool = False
    """It failed since the account may not have so many tokens waiting."""


@dataclass(frozen=True)
class Search:
    """What came of looking for a batch whose creation was never confirmed."""

    remote_id: str | None = None
    may_exist: bool = False
    """It was not found, but cannot be ruled out yet."""


class BatchApi(ABC):
    shows_creation_at_once = True
    """Whether a search that finds nothing proves at once that no batch was or will be created."""

    def __init__(self, endpoint: Endpoint, books: Books) -> None:
        self._endpoint, self._client, self._books = endpoint, endpoint.client, books
        self._options = {"timeout": _SECONDS_TO_ASK}

    @property
    def _batch(self) -> BatchRow:
        return self._books.batch

    @abstractmethod
    def write(self, requests: Iterator[tuple[str, str]], file: IO[bytes]) -> None:
        """Write pairs of an id and a request's body, as `create` sends them."""

    @abstractmethod
    async def create(self, file: IO[bytes]) -> str: ...

    @abstractmethod
    async def find(self) -> Search:
        """Look for the batch, after a creation whose reply never came."""

    @abstractmethod
    async def look(self, remote_id: str) -> Ended | None: ...

    @abstractmethod
    def read(self, result: dict[str, Any]) -> str | None:
        """The answer in one line of results. None if its request was never run."""

    @abstractmethod
    async def cancel(self, remote_id: str) -> None: ...

    @abstractmethod
    async def remove(self) -> None:
        """Delete the requests and the results from the provider's side."""

    @asynccontextmanager
    async def fetched(self, path: str) -> AsyncIterator[Iterator[dict[str, Any]]]:
        """The lines of a file of results. They go through a file, so that their size takes no memory."""
        with TemporaryFile() as file:
            async with self._endpoint.replying(path, None, {}, Completion()) as response:
                async for block in response.aiter_bytes():
                    file.write(block)
            file.seek(0)
            yield (json.loads(line) for line in file if line.strip())

    def _is_too_old(self, created_at: float) -> bool:
        return created_at < (self._batch.submitted_at or self._batch.created_at) - _CLOCKS_MAY_DIFFER


class OpenAiBatches(BatchApi):
    @property
    def _path(self) -> str:
        return f"/v1{PROTOCOLS[self._endpoint.route.protocol].path}"

    @property
    def _file_name(self) -> str:
        return f"rondel-{self._batch.id}.jsonl"

    @property
    def _label(self) -> dict[str, str]:
        return {"rondel_batch": f"{self._batch.id} {self._batch.submitted_at:.3f}"}

    def write(self, requests: Iterator[tuple[str, str]], file: IO[bytes]) -> None:
        for name, body in requests:
            file.write(
                f'{{"custom_id":"{name}","method":"POST","url":"{self._path}","body":{body}}}\n'.encode()
            )

    async def create(self, file: IO[bytes]) -> str:
        return await self._create_from(await self._upload(file))

    async def _upload(self, file: IO[bytes]) -> str:
        with self._endpoint.errors():
            sent = (self._file_name, file, "application/jsonl")
            return str(
                (await self._client.files.create(file=sent, purpose="batch", timeout=_SECONDS_TO_SEND)).id
            )

    async def _create_from(self, file_id: str) -> str:
        with self._endpoint.errors():
            about = {"endpoint": self._path, "completion_window": "24h", "metadata": self._label}
            return str(
                (await self._client.batches.create(input_file_id=file_id, **about, **self._options)).id
            )

    async def find(self) -> Search:
        if (found := await self._labelled()) is None:
            # With its file gone, a creation that is still on its way can buy nothing.
            await self._remove_uploads()
            found = await self._labelled()
        return Search(found)

    async def _labelled(self) -> str | None:
        with self._endpoint.errors():
            async for each in self._client.batches.list(limit=100, **self._options):
                if each.metadata == self._label:
                    return str(each.id)
                if self._is_too_old(each.created_at):
                    break
        return None

    async def look(self, remote_id: str) -> Ended | None:
        with self._endpoint.errors():
            found = await self._client.batches.retrieve(remote_id, **self._options)
        if found.status not in ("completed", "expired", "cancelled", "failed"):
            return None
        errors = (found.errors and found.errors.data) or []
        return Ended(
            found.status,
            found.request_counts.completed
            if found.request_counts
            else self._batch.requests * (found.status != "failed"),
            [f"/files/{each}/content" for each in (found.output_file_id, found.error_file_id) if each],
            " ".join(each.message or each.code or "" for each in errors[:3]),
            any(each.code == "token_limit_exceeded" for each in errors),
        )

    def read(self, result: dict[str, Any]) -> str | None:
        if response := result.get("response"):
            return as_answer(response["status_code"], response["body"])
        error = result.get("error") or {}
        return (
            None
            if error.get("code") in ("batch_expired", "batch_cancelled")
            else as_answer(500, {"error": error})
        )

    async def cancel(self, remote_id: str) -> None:
        # One that has just ended cannot be cancelled.
        with (
            self._endpoint.errors(),
            suppress(self._endpoint.sdk.ConflictError, self._endpoint.sdk.BadRequestError),
        ):
            await self._client.batches.cancel(remote_id, **self._options)

    async def remove(self) -> None:
        if self._batch.remote_id is None:
            return await self._remove_uploads()
        with self._endpoint.errors():
            found = await self._client.batches.retrieve(self._batch.remote_id, **self._options)
        return await self._remove_files(found.input_file_id, found.output_file_id, found.error_file_id)

    async def _remove_uploads(self) -> None:
        ours = []
        with self._endpoint.errors():
            async for each in self._client.files.list(purpose="batch", order="desc", **self._options):
                ours += [each.id] if each.filename == self._file_name else []
                if self._is_too_old(each.created_at):
                    break
        await self._remove_files(*ours)

    async def _remove_files(self, *file_ids: str | None) -> None:
        for file_id in filter(None, file_ids):
            with self._endpoint.errors(), suppress(self._endpoint.sdk.NotFoundError):
                await self._client.files.delete(file_id, **self._options)


class AnthropicBatches(BatchApi):
    shows_creation_at_once = False

    def write(self, requests: Iterator[tuple[str, str]], file: IO[bytes]) -> None:
        file.write(b'{"requests":[')
        for place, (name, body) in enumerate(requests):
            file.write(f'{"," * bool(place)}{{"custom_id":"{name}","params":{body}}}'.encode())
        file.write(b"]}")

    async def create(self, file: IO[bytes]) -> str:
        async def blocks() -> AsyncIterator[bytes]:
            file.seek(0)
            while block := file.read(_BLOCK):
                yield block

        headers = {
            "Content-Type": "application/json",
            "Content-Length": str(file.seek(0, 2)),
            **json.loads(self._batch.headers),
        }
        with self._endpoint.errors():
            options = {"headers": headers, "timeout": _SECONDS_TO_SEND}
            return str(
                (
                    await self._client.post(
                        "/v1/messages/batches", content=blocks(), cast_to=object, options=options
                    )
                )["id"]
            )

    async def find(self) -> Search:
        """A batch has no label. Only its results show whose it is, so one that is as large may be ours until it ends."""
        alike = []
        with self._endpoint.errors():
            async for each in self._client.messages.batches.list(limit=100, **self._options):
                if self._is_too_old(each.created_at.timestamp()):
                    break
                counts = each.request_counts
                size = (
                    counts.processing + counts.succeeded + counts.errored + counts.canceled + counts.expired
                )
                alike += [each] if size == self._batch.requests and not self._books.is_taken(each.id) else []
        for each in (each for each in alike if each.processing_status == "ended"):
            async with self.fetched(_results_of(each.id)) as results:
                if str(next(results, {}).get("custom_id")).startswith(f"{self._batch.id}-"):
                    return Search(each.id)
        return Search(may_exist=any(each.processing_status != "ended" for each in alike))

    async def look(self, remote_id: str) -> Ended | None:
        with self._endpoint.errors():
            found = await self._client.messages.batches.retrieve(remote_id, **self._options)
        if found.processing_status != "ended":
            return None
        counts = found.request_counts
        ending: Ending = "cancelled" if counts.canceled else "expired" if counts.expired else "completed"
        return Ended(ending, counts.succeeded, [_results_of(remote_id)])

    def read(self, result: dict[str, Any]) -> str | None:
        match result["result"]:
            case {"type": "succeeded", "message": message}:
                return as_answer(200, message)
            case {"type": "errored", "error": error}:
                return as_answer(_STATUS_OF_ERROR.get(error.get("error", error).get("type"), 500), error)
        return None

    async def cancel(self, remote_id: str) -> None:
        with self._endpoint.errors(), suppress(self._endpoint.sdk.BadRequestError):  # It has just ended.
            await self._client.messages.batches.cancel(remote_id, **self._options)

    async def remove(self) -> None:
        if self._batch.remote_id:
            with self._endpoint.errors():
                await self._client.messages.batches.delete(self._batch.remote_id, **self._options)


def _results_of(remote_id: str) -> str:
    return f"/v1/messages/batches/{remote_id}/results"


def api_for(endpoint: Endpoint, books: Books) -> BatchApi:
    return (AnthropicBatches if books.batch.protocol == "messages" else OpenAiBatches)(endpoint, books)
