"""Taking one batch as far as it can go now. Each move is safe to repeat after a crash."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from itertools import islice
from tempfile import TemporaryFile
from typing import Any

from rondel_activities.batching.apis import BatchApi, Ended
from rondel_activities.batching.books import LINES_AT_ONCE, Books
from rondel_activities.failures import as_fault
from rondel_activities.paid_calls.lines import Facts
from rondel_activities.paid_calls.outcomes import Answered, Crashed, Outcome, ProviderFailed, settlement_of
from rondel_activities.protocols.provider_errors import ProviderError
from rondel_activities.protocols.registry import PROTOCOLS
from rondel_activities.protocols.stored_reply import StoredReply
from rondel_core.billing.economy import Economy
from rondel_core.billing.pricing import terms_of, with_way
from rondel_core.config.providers import ModelRoute
from rondel_core.config.settings import Settings
from rondel_store.billing import batches
from rondel_store.billing.batch_lines import ANSWERED, Line
from rondel_store.billing.ledger import Settlement

NOT_SENT = Settlement("refused", "It waited for a batch, and was never sent.")
_NOT_RUN = Settlement("refused", "Its batch ended before it was run.")
_UNKNOWN = Settlement("unconfirmed", "It may have been run in a batch, but its result could not be found.")
_SECONDS_FOR_A_CREATION_TO_SHOW = 300
_GIVING_UP_SECONDS = 2 * 86400


@dataclass(frozen=True)
class Moment:
    now: float
    economy: Economy
    is_late: bool
    """The run cannot wait any longer, or has ended."""


class Tending:
    def __init__(
        self, books: Books, api: BatchApi, route: ModelRoute, settings: Settings, moment: Moment
    ) -> None:
        self._books, self._api, self._route, self._settings, self._moment = (
            books,
            api,
            route,
            settings,
            moment,
        )

    async def advance(self) -> None:
        """Raises a `ProviderError` if the provider has to be asked again later."""
        books = self._books
        if books.batch.state == "ready":
            return await self._send()
        if books.batch.state == "sending":
            await self._find()
        if books.batch.state in ("running", "cancelling"):
            await self._watch()
        if books.batch.state == "collected":
            await self._remove()
        return None

    async def _send(self) -> None:
        books = self._books
        with TemporaryFile() as file:
            await asyncio.to_thread(self._api.write, books.requests(), file)
            file.seek(0)
            await books.begin_sending()
            try:
                remote_id = await self._api.create(file)
            except ProviderError as error:
                if error.maybe_charged or (
                    error.response and error.response.status_code >= 500 and error.response.status_code != 529
                ):
                    raise  # It may have been created, so it stays `sending`.
                return await self._after_refusal(error)
        return await books.note_created(remote_id)

    async def _after_refusal(self, error: ProviderError) -> None:
        books, is_quota = self._books, error.code == "QUOTA_EXHAUSTED"
        await books.move(state="ready")
        if error.code == "AUTHENTICATION_FAILED" or (
            is_quota and not await asyncio.to_thread(books.waits_for_a_quota)
        ):
            return await books.fail_run(error.code, error.message)
        if error.outlook != "temporary":
            return await self._give_up(error.message)
        await self._api.remove()
        raise error

    async def _give_up(self, why: str) -> None:
        warning = f"A batch for `{self._route.name}` was refused, so its requests go as usual, at the full price. {why}"
        await self._books.close("failed", Settlement("refused", why), warning)

    async def _find(self) -> None:
        books, moment = self._books, self._moment
        found, age = await self._api.find(), moment.now - (books.batch.submitted_at or 0)
        is_settled = self._api.shows_creation_at_once or age > moment.economy.allowing(
            _SECONDS_FOR_A_CREATION_TO_SHOW / (10 if moment.is_late else 1), 50
        )
        if found.remote_id:
            await books.note_created(found.remote_id)
        elif is_settled and not found.may_exist:
            await books.move(state="ready")
        # A run that has ended is in no hurry, so its batch may yet be found and billed.
        elif found.may_exist and ((moment.is_late and not books.run.ended) or age > _GIVING_UP_SECONDS):
            await self._lose()

    async def _lose(self) -> None:
        batch = self._books.batch
        warning = (
            f"A batch of {batch.requests:,} for `{batch.model}` could not be found at its provider, and may be billed there. "
            "Its calls are unconfirmed."
        )
        await self._books.close("lost", _UNKNOWN, warning)

    async def _watch(self) -> None:
        books, moment, remote_id = self._books, self._moment, self._books.batch.remote_id or ""
        try:
            if ended := await self._api.look(remote_id):
                await self._collect(ended)
            elif moment.is_late and books.batch.state == "running":
                await self._api.cancel(remote_id)
                await books.note_cancelled()
        except ProviderError as error:
            if _is_missing(error) and moment.now > moment.economy.until:
                return await self._lose()
            if _is_missing(error):
                advice = "Resume with the key that created it. To give it up, resume with `--economy off`."
                await books.fail_run(
                    "BATCH_NOT_FOUND", f"The provider does not know the batch {remote_id}. {advice}"
                )
            elif error.code == "AUTHENTICATION_FAILED":
                await books.fail_run(error.code, error.message)
            raise
        return None

    async def _collect(self, ended: Ended) -> None:
        books, answered = self._books, 0
        if ended.is_too_large and books.batch.requests > 1:
            return await books.move(
                lambda tx: batches.split(tx, books.batch), state="collected", ending="split"
            )
        for path in ended.results:
            async with self._api.fetched(path) as results:
                while some := list(islice(results, LINES_AT_ONCE)):
                    answered += await self._settle(some)
        if ended.ending == "failed" and not ended.answered:
            return await self._give_up(ended.refusal)
        return await books.close(ended.ending, _NOT_RUN if answered >= ended.answered else _UNKNOWN)

    async def _settle(self, results: list[dict[str, Any]]) -> int:
        """Gives how many of the results are replies."""
        named = (
            (self._books.call_named(result.get("custom_id")), self._api.read(result)) for result in results
        )
        answers = {call_id: answer for call_id, answer in named if call_id is not None}
        settled = {}
        for line in await asyncio.to_thread(self._books.unanswered, list(answers)) if answers else ():
            answer = answers[line.call_id]
            settled[line.call_id] = (await self._price(line, answer) if answer else _NOT_RUN), answer
        await self._books.settle(settled)
        return sum(bool(answer and answer.startswith(ANSWERED)) for answer in answers.values())

    async def _price(self, line: Line, answer: str) -> Settlement:
        facts = Facts(**line.facts)
        completion = facts.new_completion(PROTOCOLS[self._route.protocol].completion)
        ending: Outcome = Answered()
        try:
            await StoredReply(answer, self._route).read_into(completion)
        except ProviderError as error:
            ending = ProviderFailed(error)
        except Exception as error:
            ending = Crashed(as_fault(error))
        terms = with_way(terms_of(facts.terms, completion.served_on), "batch")
        return settlement_of(ending, completion, self._route, terms, self._settings)

    async def _remove(self) -> None:
        try:
            await self._api.remove()
        except ProviderError as error:
            # A server that refused the batch may have no such files, or no such API.
            if not (_is_missing(error) or error.code == "REQUEST_REJECTED"):
                raise
        await self._books.move(state="ended")


def _is_missing(error: ProviderError) -> bool:
    return error.response is not None and error.response.status_code == 404
