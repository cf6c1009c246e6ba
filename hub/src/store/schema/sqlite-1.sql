-- Format 1. Times are microseconds since 1970, UTC.

CREATE TABLE partners (
    role        TEXT NOT NULL, -- 'partner' or 'issuer'
    did         TEXT NOT NULL,
    name        TEXT,
    agents      TEXT NOT NULL, -- a JSON array of names
    attestation TEXT,          -- the name of the partner's own policy
    quota       TEXT,          -- a JSON string, such as "1000/1d"
    depth       INTEGER NOT NULL,
    admitted_at INTEGER NOT NULL,
    expires_at  INTEGER NOT NULL,
    revoked     INTEGER NOT NULL,
    revoked_at  INTEGER,       -- the last time, even if it has been admitted since
    PRIMARY KEY (role, did)
) STRICT;

CREATE TABLE credentials (
    id           TEXT PRIMARY KEY,
    partner      TEXT NOT NULL,
    issuer       TEXT NOT NULL,
    budget       INTEGER,
    document     TEXT NOT NULL,
    status_list  TEXT NOT NULL,
    status_index INTEGER NOT NULL,
    expires_at   INTEGER NOT NULL,
    revoked_at   INTEGER,
    UNIQUE (status_list, status_index)
) STRICT;
CREATE INDEX credentials_by_partner ON credentials (partner);

CREATE TABLE revocations (
    issuer     TEXT NOT NULL,
    id         TEXT NOT NULL,
    revoked_at INTEGER NOT NULL,
    PRIMARY KEY (issuer, id)
) STRICT, WITHOUT ROWID;

CREATE TABLE lodged (
    holder     TEXT PRIMARY KEY,
    partner    TEXT NOT NULL,
    first_id   TEXT NOT NULL, -- of the first credential in its chain
    expires_at INTEGER NOT NULL,
    credential TEXT NOT NULL -- as its header carried it
) STRICT;
CREATE INDEX lodged_by_partner ON lodged (partner, first_id);

CREATE TABLE usage (
    name    TEXT PRIMARY KEY,
    used    INTEGER NOT NULL,
    ends_at INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- The time is signed, so a replay has the same one. Coming first, it keeps writes close together.
CREATE TABLE spent (
    stale_at    INTEGER NOT NULL,
    fingerprint BLOB NOT NULL,
    PRIMARY KEY (stale_at, fingerprint)
) STRICT, WITHOUT ROWID;

-- What is spent and not yet in `spent`, as JSON objects from fingerprints in hex to their times.
CREATE TABLE spent_lately (batch TEXT NOT NULL) STRICT;

CREATE TABLE nonces (
    nonce      TEXT PRIMARY KEY,
    caller     TEXT NOT NULL,
    expires_at INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE collateral (
    key        TEXT PRIMARY KEY,
    file       BLOB NOT NULL,
    source     TEXT NOT NULL,
    checked_at INTEGER NOT NULL,
    used_at    INTEGER NOT NULL
) STRICT;

CREATE TABLE secrets (
    name   TEXT PRIMARY KEY,
    sealed BLOB NOT NULL
) STRICT;

CREATE TABLE agent_keys (
    agent  TEXT PRIMARY KEY,
    sealed BLOB NOT NULL -- its broker's CA, and the seed of its handles
) STRICT;

CREATE TABLE tasks (
    number       INTEGER PRIMARY KEY,
    id           TEXT NOT NULL UNIQUE,
    agent        TEXT NOT NULL,
    owner        TEXT NOT NULL, -- the caller, as a JSON array: kind, authority, subject, role, partner
    partner      TEXT,
    context      TEXT NOT NULL,
    state        TEXT NOT NULL,
    ended        INTEGER NOT NULL,
    updated_at   INTEGER NOT NULL,
    has_webhooks INTEGER NOT NULL,
    peer_task    TEXT,          -- an A2A agent's own ids
    peer_context TEXT,
    waiting      TEXT,          -- while it waits for input: what it takes to go on after a restart
    used         TEXT,          -- once it has ended in a sandbox: what it used
    trail        TEXT NOT NULL, -- what further log entries about the task need
    head         TEXT NOT NULL  -- the A2A 1.0 Task, less its history and artifacts
) STRICT;
CREATE INDEX tasks_by_owner ON tasks (owner, agent, updated_at);
CREATE INDEX tasks_by_context ON tasks (owner, agent, context, updated_at);
CREATE INDEX tasks_unfinished ON tasks (ended) WHERE ended = 0;

CREATE TABLE task_items (
    task     INTEGER NOT NULL REFERENCES tasks ON DELETE CASCADE,
    kind     TEXT NOT NULL, -- 'message' or 'artifact'
    position INTEGER NOT NULL,
    body     TEXT NOT NULL, -- A2A 1.0 JSON
    PRIMARY KEY (task, kind, position)
) STRICT;

CREATE TABLE message_ids (
    owner   TEXT NOT NULL,
    agent   TEXT NOT NULL,
    id      TEXT NOT NULL,
    content BLOB NOT NULL, -- SHA-256 of the message and the request's metadata
    task    TEXT NOT NULL,
    PRIMARY KEY (owner, agent, id)
) STRICT, WITHOUT ROWID;
CREATE INDEX message_ids_by_task ON message_ids (task);

CREATE TABLE sandboxes (
    name   TEXT PRIMARY KEY,
    record TEXT NOT NULL -- its owner and its checkpoints, whose files are under saved/
) STRICT;

CREATE TABLE webhooks (
    task   TEXT NOT NULL REFERENCES tasks (id) ON DELETE CASCADE,
    id     TEXT NOT NULL,
    sealed BLOB NOT NULL,
    PRIMARY KEY (task, id)
) STRICT;

CREATE TABLE outbox (
    number   INTEGER PRIMARY KEY AUTOINCREMENT,
    task     TEXT NOT NULL,
    webhook  TEXT NOT NULL,
    artifact INTEGER, -- the position of an artifact to announce,
    attempts INTEGER NOT NULL,
    due_at   INTEGER NOT NULL,
    event    TEXT,    -- or else an A2A 1.0 StreamResponse
    FOREIGN KEY (task, webhook) REFERENCES webhooks ON DELETE CASCADE
) STRICT;
CREATE INDEX outbox_by_webhook ON outbox (task, webhook);

CREATE TABLE log_entries (
    id   INTEGER PRIMARY KEY,
    hash BLOB NOT NULL,
    salt BLOB NOT NULL,
    text TEXT NOT NULL
) STRICT;

CREATE TABLE log_leaves (
    position INTEGER PRIMARY KEY,
    entry    INTEGER NOT NULL REFERENCES log_entries
) STRICT;

CREATE TABLE log_head (
    only       INTEGER PRIMARY KEY CHECK (only = 1),
    origin     TEXT NOT NULL,
    size       INTEGER NOT NULL,
    edge       BLOB NOT NULL,
    checkpoint TEXT NOT NULL
) STRICT;
