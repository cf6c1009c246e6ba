-- Format 4 adds delegation, what auditors need, recordings, erasure and witnesses.

ALTER TABLE tasks ADD COLUMN erased INTEGER NOT NULL DEFAULT 0;
CREATE INDEX tasks_to_erase ON tasks (updated_at) WHERE ended AND NOT erased;

-- The tasks that each task has started.
CREATE TABLE calls (
    parent TEXT NOT NULL,
    task   TEXT NOT NULL,
    agent  TEXT NOT NULL,
    entry  BLOB NOT NULL -- its admission
) STRICT;
CREATE INDEX calls_by_parent ON calls (parent);

-- What log entries name under `kept`. A request's signature is among its task's items instead.
CREATE TABLE kept (
    digest  BLOB PRIMARY KEY,
    content BLOB NOT NULL
) STRICT;

CREATE TABLE recordings (
    task    TEXT NOT NULL,
    number  INTEGER NOT NULL, -- of an action, or 0 for how the task ended
    made_at INTEGER NOT NULL,
    sealed  BLOB NOT NULL,
    PRIMARY KEY (task, number)
) STRICT;
CREATE INDEX recordings_by_age ON recordings (made_at);

-- The latest checkpoint of each log that this hub witnesses, with its cosignature.
CREATE TABLE witnessed (
    origin     TEXT PRIMARY KEY,
    size       INTEGER NOT NULL,
    checkpoint TEXT NOT NULL
) STRICT;

-- The latest of this hub's checkpoints that each witness has cosigned.
CREATE TABLE cosigned (
    witness    TEXT PRIMARY KEY, -- its key
    checkpoint TEXT NOT NULL
) STRICT;
