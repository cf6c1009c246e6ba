"""Fills a stopped hub's SQLite with copies of rows that the hub itself wrote."""

import contextlib
import random
import sqlite3
from dataclasses import dataclass

from harness.hub import Hub
from harness.partner import Json, Key

# One task in so many is the large partner's.
LARGE_SHARE = 5
UUID = """lower(printf('%s-%s-4%.3s-8%.3s-%s', hex(randomblob(4)), hex(randomblob(2)), hex(randomblob(2)),
                       hex(randomblob(2)), hex(randomblob(6))))"""


@dataclass
class Originals:
    """Two partners that are admitted to `agent`, and the only task, which is the typical one's."""

    typical: str
    large: str
    agent: str
    task: Json


def clone(
    db: sqlite3.Connection, table: str, which: str, source: str, texts: dict[str, str], **others: str
) -> None:
    """Copies the rows `old` for each row `new`. `texts` are replaced in every column, and `others` whole."""
    values = []
    for _, name, kind, *_ in db.execute(f"PRAGMA table_info({table})").fetchall():
        value = f"old.{name}"
        for text, replacement in texts.items() if kind == "TEXT" else ():
            if db.execute(
                f"SELECT 1 FROM {table} AS old WHERE {which} AND instr({name}, ?)", [text]
            ).fetchall():
                value = f"replace({value}, '{text}', {replacement})"
        values.append(others.get(name, value))
    db.execute(f"CREATE TEMP TABLE original AS SELECT * FROM {table} AS old WHERE {which}")
    made = db.execute(
        f"INSERT INTO {table} SELECT {', '.join(values)} FROM {source} AS new CROSS JOIN original AS old"
    )
    assert made.rowcount > 0, f"{table} had no row to copy"
    db.execute("DROP TABLE original")


def fill(hub: Hub, real: Originals, tasks: int, partners: int, agents: list[str]) -> None:
    """Until there are that many of each. A partner has its tasks with one agent, spread over the past."""
    with contextlib.closing(sqlite3.connect(hub.folder / ".lazaret/lazaret.db", isolation_level=None)) as db:
        db.executescript("""
            PRAGMA journal_mode = OFF; PRAGMA secure_delete = OFF; PRAGMA temp_store = MEMORY;
            PRAGMA cache_size = -1000000; PRAGMA threads = 2; BEGIN;
            CREATE TEMP TABLE owners (number INTEGER PRIMARY KEY, did, agent, place);
        """)
        taken = {place for (place,) in db.execute("SELECT status_index FROM credentials")}
        places = random.sample(sorted(set(range(1 << 17)) - taken), partners)
        owners = [(real.large, real.agent), (real.typical, real.agent)]
        owners += [(Key().did, agents[number % len(agents)]) for number in range(partners - 2)]
        rows = [(number, *owner, places[number]) for number, owner in enumerate(owners)]
        db.executemany("INSERT INTO owners VALUES (?, ?, ?, ?)", rows)
        whose = {real.typical: "new.did", real.agent: "new.agent"}
        others, theirs = "(SELECT * FROM owners WHERE number > 1)", f"old.partner = '{real.typical}'"
        clone(db, "partners", f"old.did = '{real.typical}'", others, whose, name="'partner ' || new.number")
        clone(db, "credentials", theirs, others, whose, id=f"'urn:uuid:' || {UUID}", status_index="new.place")
        clone(db, "daily_usage", theirs, others, whose)

        db.execute(f"""
            CREATE TEMP TABLE copies AS
            WITH RECURSIVE numbers (n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM numbers WHERE n < {tasks})
            SELECT n AS number, did, agent, {UUID} AS id, {UUID} AS context, {UUID} AS message
            FROM numbers CROSS JOIN owners
            ON owners.number = iif(n % {LARGE_SHARE}, 1 + (n - n / {LARGE_SHARE}) % {partners - 1}, 0)
        """)
        # They are built quicker at the end.
        indexes = db.execute(
            "SELECT name, sql FROM sqlite_schema WHERE type = 'index' AND sql NOT NULL"
        ).fetchall()
        for name, _ in indexes:
            db.execute(f"DROP INDEX {name}")
        task, sent = real.task, real.task["history"][0]["messageId"]
        ids = whose | {task["id"]: "new.id", task["contextId"]: "new.context", sent: "new.message"}
        earlier = f"old.updated_at - ({tasks} - new.number) * 1000000"
        clone(db, "tasks", "true", "copies", ids, number="new.number", updated_at=earlier)
        clone(db, "task_items", "true", "copies", ids, task="new.number")
        db.execute("CREATE TEMP TABLE sorted AS SELECT * FROM copies ORDER BY did, message")
        clone(db, "message_ids", "true", "sorted", ids)
        for _, statement in indexes:
            db.execute(statement)
        db.execute("""
            REPLACE INTO task_counts SELECT owner, agent, state, '', partner, count(*) FROM tasks
            GROUP BY owner, agent
        """)
        db.execute("COMMIT")
        db.execute("PRAGMA journal_mode = WAL")
