"""The request for one piece of a summary."""

from __future__ import annotations

from dataclasses import replace

from rondel_activities.protocols.request import ModelRequest
from rondel_core.compaction.checking import least_summary_bytes
from rondel_core.compaction.pieces import as_material, next_piece, reply_tokens_for, summary_prompts
from rondel_core.flow.parts import ModelOptions
from rondel_core.messages.conversation import Entry, append_entry, messages_for
from rondel_core.messages.results import Compaction

_LEAST_PIECE = 100


def summary_request(request: ModelRequest, compaction: Compaction, so_far: str) -> ModelRequest:
    """Build the request that summarises the next piece of the older messages.

    `request` belongs to the turn that needs the room, and is already routed to the model that writes the
    summary.
    """
    assert request.fit is not None
    fit, new, summary = request.fit, request.values, compaction.summary
    kept = (fit.entries[position].text for position in summary["kept"])
    task = next_piece("\n\n".join(filter(None, kept)).replace("\0", ""), 0, compaction.piece_bytes // 3)
    # The limit may have been learnt from the refusal that this summary answers.
    fit = replace(fit, stated_limit=summary["limit"])
    material = as_material(fit.replaced_by(summary))

    def prompts(piece: str) -> tuple[str, str]:
        return summary_prompts(task, so_far, piece, summary["limit"], compaction.failures)

    room = compaction.piece_bytes - len("".join(prompts("")).encode(errors="replace"))
    most = max(room, compaction.piece_bytes // 4)
    if compaction.failures:
        # Halve the piece after each failed summary. A weak model copies the messages out until it is cut
        # short, however few words it is asked for.
        left = len(material[compaction.done :].encode(errors="replace"))
        most = min(most, left) // 2**compaction.failures
    piece = next_piece(material, compaction.done, max(most, _LEAST_PIECE))
    (system, prompt), end = prompts(piece), compaction.done + len(piece)
    asked, tier = Entry("user", prompt), request.options.params.get("service_tier")
    options = ModelOptions(
        max_tokens=reply_tokens_for(summary["limit"]),
        reasoning="low" if request.options.reasoning not in (None, "none") else request.options.reasoning,
        params={"service_tier": tier} if tier else {},
    )
    recipe = {
        "summary_for": request.key,
        "system": new.add(system),
        "thread": append_entry(new, None, asked),
        "party": None,
    }
    return replace(
        request,
        question=replace(
            request.question, system=system, prompt=prompt, reads_as="summary", schema=None, speaker=None
        ),
        options=options,
        messages=messages_for(system, [asked], None),
        key=new.add(recipe),
        tools=[],
        may_call_tools=False,
        files={},
        shared_start=None,
        fit=fit,
        piece_end=end if end < len(material) else None,
        # Measured on all that is left, so that the smaller piece of a second try does not let a refusal pass.
        least_summary_bytes=least_summary_bytes(material[compaction.done :], so_far, summary["limit"]),
    )
