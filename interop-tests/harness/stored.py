"""A hub that has been lived in, for tests that carry its data somewhere else.

`python -m harness.stored` keeps one in each database, as the present format's fixtures.
Their keys are for tests.
"""

import contextlib
import json
import shutil
import sqlite3
import tempfile
from pathlib import Path

from harness.governed import Api, ask, ended, pending, pointed_at, run, shell, start
from harness.hub import CHECKOUT, Hub, files_in
from harness.partner import Json
from harness.postgres import client, psql, serving

FIXTURES = CHECKOUT / "interop-tests/fixtures"
SECRET = "hunter2-and-more"
RULES = '"* API/*", { rule = "POST API/pay", effect = "financial", ask = true }'
CONFIG = shell("a", 'secrets.TOKEN = { secret = "api", hosts = ["API"] }', RULES)


def sql(hub: Hub, statement: str) -> str:
    """Goes behind a hub's back. Returns a line for each row, with | between its columns."""
    if hub.database:
        return psql(hub.database, statement)
    with contextlib.closing(sqlite3.connect(hub.folder / ".lazaret/lazaret.db")) as db, db:
        return "\n".join("|".join(map(str, row)) for row in db.execute(statement))


def holds(hub: Hub, text: str) -> bool:
    """Whether any file of the hub's state does, or any row of its PostgreSQL."""
    files = files_in(hub.folder / ".lazaret")
    rows = client("pg_dump", hub.database) if hub.database else ""
    return any(text.encode() in content for content in files) or text in rows or text.encode().hex() in rows


def fill(hub: Hub) -> Json:
    """Uses a serving hub that has `CONFIG`, and returns what must be found again."""
    alice, mallory = (hub.admit("a", options=("--name", name)) for name in ("Zoë", "mallory"))
    hub.cli("partner", "revoke", mallory.did)
    hub.cli("secret", "set", "api", stdin=SECRET)
    plain = run(alice, "a", r"printf 'héllo\n'; printf 'a\0b' >/out/file.bin", contextId="nul\0context")
    paying = start(alice, "a", 'try /pay -H "Authorization: $TOKEN" -d 5')
    hub.cli("approval", "approve", pending(hub, paying)[0]["id"])
    tasks = [ended(alice, "a", task) for task in (plain, paying)]
    return {
        "key": alice.key_file.read_text(),
        "credential": alice.credential,
        "tasks": tasks,
        "partners": ask(hub, "partner", "list"),
        "approvals": ask(hub, "approval", "list", "--all"),
        "effects": ask(hub, "task", "effects", paying["id"]),
        "log": [entry["hash"] for entry in hub.log()],
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Api() as api, serving(Path(folder)) as server:
        for name, database in (("sqlite", None), ("postgres", server.new_database())):
            hub = Hub(Path(folder, name), pointed_at(api, CONFIG), database)
            shutil.copytree(FIXTURES / "keys", hub.folder / ".lazaret/keys")
            known = fill(hub.start())
            hub.stop()
            number = sql(hub, "SELECT number FROM format" if database else "PRAGMA user_version")
            kept = FIXTURES / f"{name}-{number}.json"
            kept.write_text(json.dumps(known, ensure_ascii=False) + "\n")
            if database:
                kept.with_suffix(".sql").write_text(client("pg_dump", database, "--no-owner") + "\n")
                continue
            with contextlib.closing(sqlite3.connect(hub.folder / ".lazaret/lazaret.db")) as db:
                db.executescript(f"PRAGMA page_size = 512; VACUUM INTO '{kept.with_suffix('.db')}'")


if __name__ == "__main__":
    main()
