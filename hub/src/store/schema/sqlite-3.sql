-- Format 3 adds the agents that partners submit.

ALTER TABLE partners ADD COLUMN submits TEXT NOT NULL DEFAULT '[]'; -- a JSON array of patterns

-- A row is never removed, so that its revision can only rise.
CREATE TABLE submissions (
    name     TEXT NOT NULL,
    owner    TEXT NOT NULL,
    revision INTEGER NOT NULL,
    held     INTEGER NOT NULL, -- 0 once the operator has released the name
    versions TEXT NOT NULL,    -- the pending and the approved, whose code is under submissions/
    PRIMARY KEY (name, owner)
) STRICT;
CREATE UNIQUE INDEX submissions_by_name ON submissions (name COLLATE NOCASE) WHERE held;

-- The end of what a submitted agent has printed for its owner.
CREATE TABLE printed (
    number     INTEGER PRIMARY KEY AUTOINCREMENT,
    name       TEXT NOT NULL,
    owner      TEXT NOT NULL,
    printed_at INTEGER NOT NULL,
    task       TEXT,
    text       TEXT NOT NULL
) STRICT;
CREATE INDEX printed_by_agent ON printed (name, owner);
