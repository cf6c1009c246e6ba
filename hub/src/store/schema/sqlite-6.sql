-- Format 6 counts the tasks that have ended in each state, so that no listing has to.

CREATE TABLE task_counts (
    owner   TEXT NOT NULL,
    agent   TEXT NOT NULL,
    state   TEXT NOT NULL,
    share   TEXT NOT NULL, -- the replica that counted them, so that none waits for another
    partner TEXT,
    tasks   INTEGER NOT NULL,
    PRIMARY KEY (owner, agent, state, share)
) STRICT, WITHOUT ROWID;
CREATE INDEX task_counts_by_partner ON task_counts (partner);
CREATE INDEX task_counts_by_agent ON task_counts (agent);

INSERT INTO task_counts
SELECT owner, agent, state, '', max(partner), count(*) FROM tasks WHERE ended = 1
GROUP BY owner, agent, state;

CREATE INDEX partners_by_name ON partners (name);
CREATE INDEX daily_usage_by_partner ON daily_usage (partner, day);
