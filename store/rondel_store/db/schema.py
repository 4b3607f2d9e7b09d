"""The SQL of each migration. `migrations.py` applies them in order. Never edit one that was released.

Times are Unix seconds and money is picodollars. A `ref` column holds a reference as JSON (see
`rondel_core.messages.refs`), and a `key` column the key of a row in `texts`.
"""

RUNS_AND_LEDGER = """
CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    stamp TEXT NOT NULL,
    flow TEXT NOT NULL,
    flow_hash TEXT NOT NULL,
    submission_key TEXT NOT NULL,
    status TEXT NOT NULL,
    stop_reason TEXT,
    epoch INTEGER NOT NULL,
    queue TEXT NOT NULL,
    own_queue INTEGER NOT NULL,
    created_at DOUBLE PRECISION NOT NULL,
    ended_at DOUBLE PRECISION,
    forked_from TEXT,
    parent TEXT,
    output_ref TEXT,
    output_version BIGINT NOT NULL DEFAULT 0,
    ended_early INTEGER NOT NULL DEFAULT 0,
    failure TEXT,
    notify TEXT,
    paused INTEGER NOT NULL DEFAULT 0,
    deleted INTEGER NOT NULL DEFAULT 0,
    followed_until DOUBLE PRECISION NOT NULL DEFAULT 0
);
CREATE INDEX runs_by_time ON runs (created_at, id);
CREATE INDEX runs_by_status ON runs (status, queue);

CREATE TABLE tags (
    run_id TEXT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL,
    PRIMARY KEY (run_id, name)
) {clustered};
CREATE INDEX tags_by_value ON tags (name, value);

CREATE TABLE texts (
    run_id TEXT NOT NULL, key TEXT NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (run_id, key)
);

CREATE TABLE results (
    run_id TEXT NOT NULL, address TEXT NOT NULL,
    outcome TEXT NOT NULL,
    state TEXT NOT NULL,
    request_key TEXT,
    PRIMARY KEY (run_id, address)
) {clustered};
CREATE INDEX results_failed ON results (run_id) WHERE state = 'failed';

CREATE TABLE claims (
    run_id TEXT NOT NULL, address TEXT NOT NULL,
    worker_id TEXT,
    attempts INTEGER NOT NULL DEFAULT 0,
    failures INTEGER NOT NULL DEFAULT 0,
    waited DOUBLE PRECISION NOT NULL DEFAULT 0,
    retry_reason TEXT,
    PRIMARY KEY (run_id, address)
) {clustered};

CREATE TABLE calls (
    id {serial_key},
    run_id TEXT NOT NULL, address TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    step TEXT NOT NULL, path TEXT NOT NULL, iteration INTEGER, attempt INTEGER NOT NULL,
    model TEXT NOT NULL,
    provider TEXT NOT NULL,
    scopes TEXT,
    worker_id TEXT NOT NULL,
    state TEXT NOT NULL,
    reserved_usd BIGINT,
    reserved_tokens BIGINT NOT NULL,
    input_tokens BIGINT, cached_tokens BIGINT, output_tokens BIGINT, reasoning_tokens BIGINT,
    cache_write_tokens BIGINT,
    usd BIGINT,
    rates TEXT,
    note TEXT,
    settled_at DOUBLE PRECISION
);
CREATE INDEX calls_by_run ON calls (run_id);
CREATE INDEX calls_by_provider ON calls (provider, at);
CREATE INDEX calls_open ON calls (worker_id) WHERE state = 'in_flight';

CREATE TABLE turns (
    run_id TEXT NOT NULL, n INTEGER NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    address TEXT NOT NULL, step TEXT NOT NULL, path TEXT NOT NULL, iteration INTEGER,
    party INTEGER, speaker TEXT,
    model TEXT,
    text_key TEXT NOT NULL, reasoning_key TEXT, request_key TEXT, tool_calls_key TEXT,
    usd BIGINT,
    note TEXT,
    reused INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (run_id, n)
) {clustered};

CREATE TABLE steps (
    run_id TEXT NOT NULL, path TEXT NOT NULL,
    position BIGINT NOT NULL, name TEXT NOT NULL, status TEXT NOT NULL, value_ref TEXT NOT NULL,
    PRIMARY KEY (run_id, path)
) {clustered};

CREATE TABLE loops (
    run_id TEXT NOT NULL, path TEXT NOT NULL,
    position BIGINT NOT NULL, id TEXT NOT NULL, kind TEXT NOT NULL,
    cap BIGINT NOT NULL, scored INTEGER NOT NULL,
    iterations BIGINT NOT NULL, stop_reason TEXT, best_iteration BIGINT,
    items_key TEXT, available BIGINT NOT NULL,
    PRIMARY KEY (run_id, path)
) {clustered};

CREATE TABLE iterations (
    run_id TEXT NOT NULL, loop TEXT NOT NULL, number BIGINT NOT NULL,
    value_ref TEXT, score DOUBLE PRECISION, stop_reason TEXT, failure TEXT,
    PRIMARY KEY (run_id, loop, number)
) {clustered};

CREATE TABLE variables (
    run_id TEXT NOT NULL, name TEXT NOT NULL,
    position BIGINT NOT NULL, version BIGINT NOT NULL, value_ref TEXT NOT NULL,
    PRIMARY KEY (run_id, name)
) {clustered};

CREATE TABLE events (
    run_id TEXT NOT NULL, seq BIGINT NOT NULL,
    at DOUBLE PRECISION NOT NULL, type TEXT NOT NULL, step TEXT, path TEXT, data TEXT NOT NULL,
    PRIMARY KEY (run_id, seq)
) {clustered};

CREATE TABLE approvals (
    run_id TEXT NOT NULL, address TEXT NOT NULL,
    id TEXT NOT NULL, step TEXT NOT NULL, question TEXT NOT NULL,
    requested_at DOUBLE PRECISION NOT NULL, after_turn INTEGER NOT NULL,
    awaited INTEGER NOT NULL DEFAULT 0,
    answer TEXT,
    PRIMARY KEY (run_id, address)
);

CREATE TABLE session_items (
    position {serial_key},
    session_id TEXT NOT NULL, kind TEXT NOT NULL, key TEXT NOT NULL, data TEXT NOT NULL,
    UNIQUE (session_id, kind, key)
);

CREATE TABLE totals (scope TEXT PRIMARY KEY, usd BIGINT NOT NULL, tokens BIGINT NOT NULL, calls BIGINT NOT NULL);
CREATE TABLE providers (name TEXT PRIMARY KEY, quiet_until DOUBLE PRECISION NOT NULL);

CREATE TABLE steers (id {serial_key}, run_id TEXT NOT NULL, text_key TEXT NOT NULL, address TEXT);
CREATE INDEX steers_by_run ON steers (run_id);

CREATE TABLE inherited (
    run_id TEXT NOT NULL, address TEXT NOT NULL,
    request_key TEXT NOT NULL, outcome TEXT NOT NULL, turns TEXT NOT NULL,
    PRIMARY KEY (run_id, address)
);

CREATE TABLE notices (
    id {serial_key},
    run_id TEXT NOT NULL, target TEXT NOT NULL, event TEXT NOT NULL, data TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL, due_at DOUBLE PRECISION NOT NULL, attempts INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE workers (
    id TEXT PRIMARY KEY, host TEXT NOT NULL, pid INTEGER NOT NULL, seen_at DOUBLE PRECISION NOT NULL,
    about TEXT NOT NULL
);
CREATE TABLE pollers (queue TEXT NOT NULL, worker_id TEXT NOT NULL, PRIMARY KEY (queue, worker_id));

CREATE TABLE quirks (
    endpoint TEXT NOT NULL, quirk TEXT NOT NULL, at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (endpoint, quirk)
)
"""

WAITS_AND_DEATHS = """
ALTER TABLE runs ADD COLUMN max_wait DOUBLE PRECISION;
ALTER TABLE claims ADD COLUMN waited_as_told DOUBLE PRECISION NOT NULL DEFAULT 0;
ALTER TABLE claims ADD COLUMN shortest_wait DOUBLE PRECISION;
ALTER TABLE claims ADD COLUMN retry_at DOUBLE PRECISION;
ALTER TABLE claims ADD COLUMN unread_key TEXT;
ALTER TABLE claims ADD COLUMN runs_code INTEGER NOT NULL DEFAULT 0;
ALTER TABLE claims ADD COLUMN deaths INTEGER NOT NULL DEFAULT 0;
ALTER TABLE claims ADD COLUMN deaths_alone INTEGER NOT NULL DEFAULT 0;
ALTER TABLE calls ADD COLUMN prompt_digest TEXT;
CREATE INDEX calls_by_prompt ON calls (prompt_digest) WHERE prompt_digest IS NOT NULL;
ALTER TABLE loops ADD COLUMN marker_misses BIGINT NOT NULL DEFAULT 0;
ALTER TABLE loops ADD COLUMN marker_doubt TEXT;
ALTER TABLE session_items ADD COLUMN run_id TEXT;
CREATE INDEX session_items_by_run ON session_items (run_id);
CREATE TABLE gone_receivers (digest TEXT PRIMARY KEY, at DOUBLE PRECISION NOT NULL)
"""

SAVINGS_AND_SILENCE = """
ALTER TABLE calls ADD COLUMN saved_usd BIGINT;
ALTER TABLE calls ADD COLUMN silent_since DOUBLE PRECISION
"""

OWN_CODE = """
CREATE TABLE exchanges (
    run_id TEXT NOT NULL, address TEXT NOT NULL, digest TEXT NOT NULL, occurrence INTEGER NOT NULL,
    n INTEGER NOT NULL, made_in INTEGER NOT NULL, used_in INTEGER NOT NULL,
    reply_key TEXT NOT NULL, turn TEXT,
    PRIMARY KEY (run_id, address, digest, occurrence)
);
CREATE TABLE bill_notes (
    run_id TEXT NOT NULL, at DOUBLE PRECISION NOT NULL, model TEXT, reused_usd BIGINT NOT NULL,
    unmetered INTEGER NOT NULL
);
CREATE INDEX bill_notes_by_run ON bill_notes (run_id);
ALTER TABLE runs ADD COLUMN replay TEXT;
ALTER TABLE runs ADD COLUMN parent_run TEXT;
ALTER TABLE runs ADD COLUMN parent_address TEXT;
ALTER TABLE runs ADD COLUMN stopped_by TEXT;
CREATE INDEX runs_by_parent ON runs (parent_run, parent_address) WHERE parent_run IS NOT NULL
"""

COMPACTION = """
ALTER TABLE runs ADD COLUMN compacts INTEGER NOT NULL DEFAULT 0
"""

BATCHES = """
CREATE TABLE reusable (
    run_id TEXT NOT NULL, request_key TEXT NOT NULL, source TEXT NOT NULL, n INTEGER NOT NULL,
    address TEXT NOT NULL, model TEXT NOT NULL,
    used_at TEXT, usd BIGINT,
    PRIMARY KEY (run_id, request_key, n)
) {clustered};
CREATE INDEX calls_by_path ON calls (run_id, path {bytewise});
CREATE INDEX loops_by_path ON loops (run_id, path {bytewise});
CREATE INDEX batches ON loops (run_id, kind) WHERE kind = 'for_each';
CREATE INDEX iterations_short ON iterations (run_id, loop, number) WHERE stop_reason NOT IN ('finished', 'passed')
"""

LOOKUPS = """
CREATE INDEX calls_by_time ON calls (at);
CREATE INDEX runs_by_id ON runs (id {bytewise})
"""

# Runs that had ended keep the verdict that they were given then. Runs in flight begin a new epoch, which goes on
# from their recorded results, since the old one's history does not replay. Their steps' clocks keep running.
VERDICTS = """
ALTER TABLE runs ADD COLUMN verdict TEXT;
ALTER TABLE runs ADD COLUMN fell_short TEXT;
ALTER TABLE iterations ADD COLUMN checked INTEGER NOT NULL DEFAULT 0;
ALTER TABLE iterations ADD COLUMN fell_short TEXT;
ALTER TABLE iterations ADD COLUMN inner_score DOUBLE PRECISION;
CREATE TABLE clocks (
    run_id TEXT NOT NULL, path TEXT NOT NULL, is_budget INTEGER NOT NULL, began_at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (run_id, path, is_budget)
) {clustered};
CREATE TABLE parked (run_id TEXT NOT NULL, number BIGINT NOT NULL, piece TEXT NOT NULL, PRIMARY KEY (run_id, number));
UPDATE iterations SET checked = 1 WHERE stop_reason IN ('passed', 'max_iterations', 'stalled');
UPDATE runs SET verdict = CASE
    WHEN stop_reason IN ('failed', 'cancelled') THEN stop_reason
    WHEN stop_reason IN ('max_iterations', 'stalled', 'budget', 'rejected') OR EXISTS (
        SELECT 1 FROM iterations JOIN loops ON loops.run_id = iterations.run_id AND path = loop
        WHERE iterations.run_id = runs.id AND kind = 'for_each' AND path NOT LIKE '%[%'
        AND iterations.stop_reason NOT IN ('finished', 'passed')
    ) THEN 'not_passed'
    WHEN stop_reason = 'passed' OR EXISTS (SELECT 1 FROM iterations WHERE run_id = runs.id AND checked = 1) THEN 'passed'
    ELSE 'done' END
WHERE status <> 'running';
INSERT INTO clocks (run_id, path, is_budget, began_at)
    SELECT steps.run_id, steps.path, is_budget, MAX(at)
    FROM runs JOIN steps ON steps.run_id = runs.id JOIN events ON events.run_id = runs.id AND events.path = steps.path
    CROSS JOIN (SELECT 0 AS is_budget UNION SELECT 1) AS both_kinds
    WHERE runs.status = 'running' AND steps.status = 'running' AND type = 'step_started'
    GROUP BY steps.run_id, steps.path, is_budget;
UPDATE runs SET epoch = epoch + 1, parent = NULL WHERE status = 'running'
"""

OFFERS = """
CREATE TABLE offers (
    run_id TEXT NOT NULL, rule TEXT NOT NULL, request_key TEXT NOT NULL, address TEXT NOT NULL, number INTEGER NOT NULL,
    source TEXT, model TEXT, usd BIGINT, answer TEXT, turns TEXT NOT NULL DEFAULT '[]', taken_at TEXT,
    position INTEGER NOT NULL DEFAULT 0, made_in INTEGER NOT NULL DEFAULT 0, used_in INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (run_id, rule, request_key, address, number)
);
CREATE INDEX offers_by_address ON offers (run_id, address, rule);
CREATE INDEX offers_taken ON offers (run_id, taken_at) WHERE taken_at IS NOT NULL;
ALTER TABLE calls ADD COLUMN server TEXT;
ALTER TABLE calls ADD COLUMN billed_to TEXT;
CREATE INDEX calls_billed_to ON calls (billed_to) WHERE billed_to IS NOT NULL;
ALTER TABLE runs ADD COLUMN resumed_in TEXT;
ALTER TABLE runs ADD COLUMN resumed_at_address TEXT;
ALTER TABLE runs ADD COLUMN resumers_budgets TEXT;
CREATE INDEX runs_by_resumer ON runs (resumed_in) WHERE resumed_in IS NOT NULL;
ALTER TABLE runs ADD COLUMN unheard_unpauses INTEGER NOT NULL DEFAULT 0
"""

REPORTED_USAGE = """
ALTER TABLE bill_notes ADD COLUMN reported_usd BIGINT;
ALTER TABLE bill_notes ADD COLUMN reported_input BIGINT;
ALTER TABLE bill_notes ADD COLUMN reported_output BIGINT
"""

REPLAY_AND_WAITS = """
ALTER TABLE offers ADD COLUMN gave_up_after DOUBLE PRECISION;
ALTER TABLE offers ADD COLUMN strand TEXT;
ALTER TABLE offers ADD COLUMN state TEXT NOT NULL DEFAULT 'done';
ALTER TABLE approvals ADD COLUMN heard INTEGER NOT NULL DEFAULT 0;
ALTER TABLE claims ADD COLUMN lacking TEXT;
ALTER TABLE runs ADD COLUMN log TEXT;
ALTER TABLE runs ADD COLUMN adoptable INTEGER NOT NULL DEFAULT 0;
CREATE INDEX runs_to_adopt ON runs (created_at) WHERE adoptable = 1 AND own_queue = 1 AND status = 'running';
CREATE TABLE sleeps (
    run_id TEXT NOT NULL, address TEXT NOT NULL, ends_at DOUBLE PRECISION NOT NULL, PRIMARY KEY (run_id, address)
) {clustered};
CREATE TABLE command_spans (
    run_id TEXT NOT NULL, address TEXT NOT NULL, began_at DOUBLE PRECISION NOT NULL, ended_at DOUBLE PRECISION,
    lock_file TEXT NOT NULL, worker_id TEXT NOT NULL, epoch INTEGER NOT NULL,
    PRIMARY KEY (run_id, address)
) {clustered}
"""

STEERS_SENT_AGAIN = "ALTER TABLE steers ADD COLUMN request_id TEXT"

# `events.of_type` repeats the index's condition, word for word.
FOR_THE_MORNING = """
ALTER TABLE claims ADD COLUMN output TEXT;
ALTER TABLE runs ADD COLUMN dismissed INTEGER NOT NULL DEFAULT 0;
CREATE INDEX runs_fallen_short ON runs (ended_at) WHERE verdict IN ('not_passed', 'failed');
CREATE INDEX runs_by_original ON runs (forked_from) WHERE forked_from IS NOT NULL;
CREATE INDEX rare_events ON events (run_id, type, seq) WHERE type NOT IN (
    'turn_started', 'text', 'turn_ended', 'call_ended', 'step_started', 'step_ended', 'iteration_started', 'iteration_ended'
)
"""

PROVIDERS_BATCHES = """
ALTER TABLE runs ADD COLUMN economy_given TEXT;
ALTER TABLE runs ADD COLUMN economy_until DOUBLE PRECISION;
ALTER TABLE runs ADD COLUMN economy_seconds DOUBLE PRECISION;
CREATE TABLE provider_batches (
    id TEXT PRIMARY KEY, run_id TEXT NOT NULL,
    model TEXT NOT NULL, provider TEXT NOT NULL, server TEXT NOT NULL, protocol TEXT NOT NULL, headers TEXT NOT NULL,
    state TEXT NOT NULL, requests INTEGER NOT NULL, bytes BIGINT NOT NULL, is_split INTEGER NOT NULL DEFAULT 0,
    seconds_needed DOUBLE PRECISION NOT NULL, latest_at DOUBLE PRECISION,
    created_at DOUBLE PRECISION NOT NULL, changed_at DOUBLE PRECISION NOT NULL, look_at DOUBLE PRECISION NOT NULL,
    submitted_at DOUBLE PRECISION, remote_id TEXT, ending TEXT, worker_id TEXT, trouble TEXT
);
CREATE INDEX batches_by_run ON provider_batches (run_id);
CREATE INDEX batches_open ON provider_batches (run_id) WHERE state <> 'ended';
CREATE TABLE batch_lines (
    run_id TEXT NOT NULL, address TEXT NOT NULL, call_id BIGINT NOT NULL, batch_id TEXT,
    request_key TEXT NOT NULL, facts TEXT NOT NULL, body TEXT, answer TEXT, usd BIGINT,
    is_inherited INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (run_id, address)
);
CREATE INDEX lines_inherited ON batch_lines (run_id, request_key) WHERE is_inherited = 1;
CREATE INDEX lines_by_batch ON batch_lines (batch_id, call_id) WHERE batch_id IS NOT NULL
"""
