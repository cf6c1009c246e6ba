-- Format 5 adds workers, objects and restores, and the columns in which a cluster names a replica.
-- Those are empty here.

ALTER TABLE tasks ADD COLUMN replica TEXT NOT NULL DEFAULT '';
ALTER TABLE effects ADD COLUMN replica TEXT NOT NULL DEFAULT '';
ALTER TABLE sandboxes ADD COLUMN replica TEXT NOT NULL DEFAULT '';
ALTER TABLE outbox ADD COLUMN replica TEXT NOT NULL DEFAULT '';

DROP INDEX tasks_to_erase;
CREATE INDEX tasks_to_erase ON tasks (updated_at) WHERE ended = 1 AND erased = 0;

ALTER TABLE daily_usage RENAME TO old_usage;
CREATE TABLE daily_usage (
    day        TEXT NOT NULL,
    partner    TEXT NOT NULL,
    agent      TEXT NOT NULL,
    share      TEXT NOT NULL, -- the replica that counted it, so that none waits for another
    tasks      INTEGER NOT NULL,
    cpu_us     INTEGER NOT NULL,
    actions    INTEGER NOT NULL,
    bytes_out  INTEGER NOT NULL,
    bytes_in   INTEGER NOT NULL,
    tokens_in  INTEGER NOT NULL,
    tokens_out INTEGER NOT NULL,
    cost       INTEGER NOT NULL, -- in billionths
    PRIMARY KEY (day, partner, agent, share)
) STRICT, WITHOUT ROWID;
INSERT INTO daily_usage
SELECT day, partner, agent, '', tasks, cpu_us, actions, bytes_out, bytes_in, tokens_in, tokens_out, cost
FROM old_usage;
DROP TABLE old_usage;

-- The name of the object that holds a large body, which is then empty. It ends in its SHA-256.
ALTER TABLE task_items ADD COLUMN object TEXT;

-- Objects that no row names, or none yet.
CREATE TABLE garbage (
    object TEXT PRIMARY KEY,
    holder TEXT NOT NULL, -- its task or sandbox
    due_at INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE workers (
    name      TEXT PRIMARY KEY,
    key       BLOB NOT NULL UNIQUE,
    state     TEXT NOT NULL, -- active, draining or revoked
    joined_at INTEGER NOT NULL
) STRICT;

CREATE TABLE join_tokens (
    digest     BLOB PRIMARY KEY,
    uses       INTEGER NOT NULL,
    expires_at INTEGER NOT NULL
) STRICT;

-- Tokens and signatures from before the last of these are void.
CREATE TABLE restores (restored_at INTEGER PRIMARY KEY) STRICT;
