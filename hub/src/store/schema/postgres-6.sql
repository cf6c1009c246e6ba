-- Format 6 counts the tasks that have ended in each state, as sqlite-6.sql describes.

CREATE TABLE task_counts (
    owner TEXT COLLATE "C",
    agent TEXT COLLATE "C",
    state TEXT COLLATE "C",
    share TEXT COLLATE "C",
    partner TEXT,
    tasks BIGINT NOT NULL,
    PRIMARY KEY (owner, agent, state, share)
);
CREATE INDEX task_counts_by_partner ON task_counts (partner);
CREATE INDEX task_counts_by_agent ON task_counts (agent);

-- A trigger saves a round trip, and counts for a replica that has yet to be upgraded too.
CREATE FUNCTION count_task() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO task_counts VALUES (NEW.owner, NEW.agent, NEW.state, NEW.replica, NEW.partner, 1)
    ON CONFLICT (owner, agent, state, share) DO UPDATE
    SET tasks = task_counts.tasks + 1, partner = coalesce(task_counts.partner, NEW.partner);
    RETURN NULL;
END $$;
CREATE TRIGGER task_ended AFTER UPDATE OF ended ON tasks
FOR EACH ROW WHEN (OLD.ended = 0 AND NEW.ended = 1) EXECUTE FUNCTION count_task();

INSERT INTO task_counts
SELECT owner, agent, state, '', max(partner), count(*) FROM tasks WHERE ended = 1
GROUP BY owner, agent, state;

CREATE INDEX partners_by_name ON partners (name);
CREATE INDEX daily_usage_by_partner ON daily_usage (partner, day);
