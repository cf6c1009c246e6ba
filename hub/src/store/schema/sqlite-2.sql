-- Format 2 adds what governing actions needs.

CREATE TABLE approvals (
    id          TEXT PRIMARY KEY,
    task        TEXT NOT NULL, -- empty for a change of the configuration
    digest      BLOB NOT NULL, -- of all that it covers
    state       TEXT NOT NULL, -- pending, approved, rejected, spent, expired or void
    created_at  INTEGER NOT NULL,
    expires_at  INTEGER NOT NULL,
    announced   INTEGER NOT NULL,
    note        TEXT,
    summary     TEXT NOT NULL,
    trail       TEXT,
    sealed      BLOB           -- the request itself, until it can no longer be sent
) STRICT;
CREATE INDEX approvals_by_task ON approvals (task, digest);
CREATE INDEX approvals_open ON approvals (expires_at) WHERE state IN ('pending', 'approved');

-- The ledger: each write that a task has made, or may have.
CREATE TABLE effects (
    task    TEXT NOT NULL,
    number  INTEGER NOT NULL,
    key     BLOB,          -- the hash of its Idempotency-Key
    digest  BLOB NOT NULL,
    state   TEXT NOT NULL, -- sending, answered, unknown, undoing, undone or undo_unknown
    made_at INTEGER NOT NULL,
    summary TEXT NOT NULL,
    trail   TEXT NOT NULL,
    status  INTEGER,
    reply   BLOB,          -- sealed, and kept while the task lives
    undo    BLOB,          -- sealed
    PRIMARY KEY (task, number)
) STRICT;
CREATE INDEX effects_in_flight ON effects (state) WHERE state IN ('sending', 'undoing');
CREATE INDEX effects_with_replies ON effects (task) WHERE reply IS NOT NULL;

CREATE TABLE labels (
    kind   TEXT NOT NULL, -- task, context, sandbox or store
    holder TEXT NOT NULL,
    label  TEXT NOT NULL,
    PRIMARY KEY (kind, holder, label)
) STRICT, WITHOUT ROWID;

CREATE TABLE daily_usage (
    day        TEXT NOT NULL,
    partner    TEXT NOT NULL,
    agent      TEXT NOT NULL,
    tasks      INTEGER NOT NULL,
    cpu_us     INTEGER NOT NULL,
    actions    INTEGER NOT NULL,
    bytes_out  INTEGER NOT NULL,
    bytes_in   INTEGER NOT NULL,
    tokens_in  INTEGER NOT NULL,
    tokens_out INTEGER NOT NULL,
    cost       INTEGER NOT NULL, -- in billionths
    PRIMARY KEY (day, partner, agent)
) STRICT, WITHOUT ROWID;
