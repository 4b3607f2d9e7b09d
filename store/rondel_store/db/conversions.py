"""Migrations that convert stored data, so that readers need to know only today's form.

They use no other code of Rondel's, since that code changes and a released migration must not.
"""

from __future__ import annotations

import hashlib
import json
from typing import Any

from rondel_store.db.transaction import Transaction


def move_answers_into_offers(tx: Transaction) -> None:
    tx.run(
        "INSERT INTO offers (run_id, rule, request_key, address, number, source, model, usd, taken_at) "
        "SELECT run_id, 'reuse', request_key, address, n, source, model, usd, used_at FROM reusable"
    )
    for run_id in tx.column("SELECT DISTINCT run_id FROM inherited"):
        taken = set(tx.column("SELECT address FROM turns WHERE run_id = ? AND reused = 1", run_id))
        sql = "SELECT address, request_key, outcome, turns FROM inherited WHERE run_id = ?"
        for address, key, outcome, turns in tx.tuples(sql, run_id):
            place = {"run_id": run_id, "rule": "fork", "request_key": key, "address": address, "number": 0}
            taken_at = address if address in taken else None
            tx.insert(
                "offers", **place, **_turn_columns(json.loads(turns)), answer=outcome, taken_at=taken_at
            )
    for run_id in tx.column("SELECT DISTINCT run_id FROM exchanges"):
        sql = "SELECT address, digest, occurrence, n, made_in, used_in, reply_key, turn FROM exchanges WHERE run_id = ?"
        for address, digest, occurrence, position, made_in, used_in, reply_key, turn in tx.tuples(
            sql, run_id
        ):
            turns = [json.loads(turn)] if turn else []
            place = {
                "run_id": run_id,
                "rule": "replay",
                "request_key": digest,
                "address": address,
                "number": occurrence,
            }
            passes = {"position": position, "made_in": made_in, "used_in": used_in}
            taken_at = turns[0]["address"] if turns and used_in > made_in else None
            tx.insert(
                "offers", **place, **passes, **_turn_columns(turns), answer=reply_key, taken_at=taken_at
            )
    for table in ("reusable", "inherited", "exchanges"):
        tx.run(f"DROP TABLE {table}")


def _turn_columns(turns: list[dict[str, Any]]) -> dict[str, Any]:
    last = turns[-1] if turns else {}
    return {"turns": json.dumps(turns), "model": last.get("model"), "usd": last.get("usd")}


def put_whole_tools_in_request_keys(tx: Transaction) -> None:
    """Add two missing parameters of `read_file` to stored lists of tools, and rekey the requests.

    Up to 0.2.0, the list from which a request's key was made lacked `first_line` and `last_line`. A fork
    finds turns by that key, so without this it would not reuse the turns of an old run.
    """
    start = '"description":"Read a text file. The path is relative to the workspace.","parameters":{"type":"object",'
    path = '"properties":{"path":{"type":"string"}'
    lines = (
        ',"first_line":{"type":"integer","description":"Where to begin, from 1."}'
        ',"last_line":{"type":"integer","description":"The last to read."}'
    )
    before, after = f"{start}{path}}}", f"{start}{path}{lines}}}"
    sql = "SELECT run_id, key, body FROM texts WHERE body LIKE ? AND body LIKE ?"
    for run_id, key, body in tx.tuples(sql, '[{"type":"function"%', f"%{before}%"):
        _rekey_requests(tx, run_id, "tools", {key: _store(tx, run_id, body.replace(before, after))})


def _rekey_requests(tx: Transaction, run_id: str, field: str, new_keys: dict[str, str]) -> None:
    """Store a new copy of each request whose `field` holds a key that `new_keys` replaces.

    The results, turns and offers that named the old request then name the copy.
    """
    moved = {}
    sql = "SELECT key, body FROM texts WHERE run_id = ? AND body LIKE ?"
    for key, body in tx.tuples(sql, run_id, f'{{%"{field}":"%'):
        if "thread" in (request := json.loads(body)) and (old := str(request.get(field))) in new_keys:
            moved[key] = _store(tx, run_id, body.replace(old, new_keys[old]))
    for table, place in (("results", "address"), ("turns", "n")):
        for at, key in tx.tuples(f"SELECT {place}, request_key FROM {table} WHERE run_id = ?", run_id):
            if key in moved:
                tx.run(
                    f"UPDATE {table} SET request_key = ? WHERE run_id = ? AND {place} = ?",
                    moved[key],
                    run_id,
                    at,
                )
    for holder in (run_id, *tx.column("SELECT DISTINCT run_id FROM offers WHERE source = ?", run_id)):
        sql = "UPDATE offers SET request_key = ? WHERE run_id = ? AND rule IN ('fork', 'reuse') AND request_key = ?"
        for old, new in moved.items():
            tx.run(sql, new, holder, old)
    # A request for a summary holds the key of the request that was too long, so it changes too.
    if field == "tools":
        _rekey_requests(tx, run_id, "summary_for", moved)


def find_owners_of_session_items(tx: Transaction) -> None:
    """Fill in which run made each session item. `delete` needs that, and 0.1.0 did not record it.

    The run is worked out from the item's key, or for a background task from the parent named in its data.
    """
    sql = "SELECT position, session_id, kind, key, data FROM session_items WHERE run_id IS NULL"
    owners: dict[str, dict[str, str]] = {}
    for position, session, kind, key, data in tx.tuples(sql):
        if session not in owners:
            owners[session] = _runs_by_id_and_call_key(tx, session)
        parent = json.loads(data)["parent"] if kind == "task" else ""
        clues = (parent, key, key.partition(".")[0])
        if owner := next((owners[session][clue] for clue in clues if clue in owners[session]), None):
            tx.run("UPDATE session_items SET run_id = ? WHERE position = ?", owner, position)


def _runs_by_id_and_call_key(tx: Transaction, session: str) -> dict[str, str]:
    """The session's runs, each under its id and under the idempotency key of each of its calls."""
    tagged = "SELECT run_id FROM tags WHERE name = 'session' AND value = ?"
    sql = f"SELECT id, stamp FROM runs WHERE id = ? OR id IN ({tagged})"
    found = {}
    for run_id, stamp in tx.tuples(sql, session.removeprefix("run-"), session):
        found[run_id] = run_id
        for address in tx.column("SELECT address FROM results WHERE run_id = ?", run_id):
            found[hashlib.sha256(f"{run_id} {stamp} {address}".encode()).hexdigest()[:32]] = run_id
    return found


def copy_errors_into_events(tx: Transaction) -> None:
    """Copy each failed run's error into its `run_ended` event. In 0.1.0 only the run's row had it."""
    ends = tx.tuples(
        "SELECT id, failure, seq, data FROM runs JOIN events ON run_id = id AND at = ended_at "
        "WHERE failure IS NOT NULL AND type = 'run_ended'"
    )
    for run_id, stored, seq, data in ends:
        failure = json.loads(stored)
        ref = failure["message"]
        message = json.loads(_body(tx, run_id, ref)) if isinstance(ref, str) else ref and ref[1]
        whole = {"error": message, "code": failure["code"]} | json.loads(data)
        tx.run("UPDATE events SET data = ? WHERE run_id = ? AND seq = ?", json.dumps(whole), run_id, seq)


def turn_payers_into_parents_budgets(tx: Transaction) -> None:
    """Convert the `payer` of each stored submission into `parents_budgets`.

    In 0.1.0, a background task's `payer` was the scope of the run whose budget the task spent.
    """
    sql = "SELECT id, body FROM runs JOIN texts ON run_id = id AND key = submission_key WHERE body LIKE ?"
    for run_id, body in tx.tuples(sql, '%"payer":"%'):
        submission = json.loads(body)
        if (payer := submission.pop("payer", None)) and submission.get("budget"):
            submission["parents_budgets"] = [[payer, submission["budget"]]]
            key = _store(tx, run_id, json.dumps(submission))
            tx.run("UPDATE runs SET submission_key = ? WHERE id = ?", key, run_id)


def _body(tx: Transaction, run_id: str, key: str) -> str:
    return str(tx.value("SELECT body FROM texts WHERE run_id = ? AND key = ?", run_id, key) or "null")


def _store(tx: Transaction, run_id: str, body: str) -> str:
    key = hashlib.blake2b(body.encode(), digest_size=12).hexdigest()
    tx.insert("texts", run_id=run_id, key=key, body=body)
    return key
