"""What one task costs PostgreSQL, with two replicas and two workers."""

import argparse
import contextlib
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.cluster import Cluster, Through
from harness.governed import Api, pointed_at, shell
from harness.hub import Hub
from harness.partner import state
from harness.postgres import Postgres

SCRIPTS = {"a task": "echo done", "a task with one outside write": "curl -s $API/orders -d 1"}
# By name, each with its unit's size.
COUNTERS = {
    "statements": ("SELECT sum(calls) FROM pg_stat_statements", 1),
    "commits that write": ("SELECT commits FROM written", 1),
    "flushes of the WAL": ("SELECT sum(fsyncs) FROM pg_stat_io WHERE object = 'wal'", 1),
    "KiB of WAL": ("SELECT pg_current_wal_lsn() - '0/0'", 1024),
    "KiB stored": ("SELECT pg_database_size(current_database())", 1024),
    "log entries": ("SELECT count(*) FROM log_entries", 1),
}
WRITTEN = """CREATE EXTENSION pg_stat_statements; CREATE EXTENSION pg_walinspect;
CREATE VIEW written AS SELECT count AS commits FROM pg_get_wal_stats('{}', pg_current_wal_flush_lsn(), true)
WHERE "resource_manager/record_type" = 'Transaction/COMMIT'"""


def processor_ms(pids: set[int]) -> float:
    ticks = 0
    for pid in pids:
        with contextlib.suppress(OSError):
            ticks += sum(map(int, Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[11:13]))
    return 1000 * ticks / os.sysconf("SC_CLK_TCK")


def read(server: Postgres, url: str, replicas: list[Hub]) -> dict[str, float]:
    assert server.process
    pid = server.process.pid
    backends = {pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())}
    return {
        "ms of PostgreSQL's processor": processor_ms(backends),
        "ms of the replicas' processor": processor_ms({hub.process.pid for hub in replicas if hub.process}),
        **{name: float(server.sql(text, url)) / unit for name, (text, unit) in COUNTERS.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=2000)
    parser.add_argument("--at-once", type=int, default=32)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        # Not /tmp, which is often in memory and would make a durable commit free.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        settings = "shared_preload_libraries=pg_stat_statements", "wal_keep_size=1GB"
        server, api = stack.enter_context(Postgres(folder, *settings)), stack.enter_context(Api())
        url, config = server.new_database(), pointed_at(api, shell("a"))
        server.sql(WRITTEN.format(server.sql("SELECT pg_current_wal_flush_lsn()")), url)
        cluster = stack.enter_context(Cluster(folder, config, url, "workers = true"))
        replicas = [cluster.replica().start() for _ in range(2)]
        for _ in range(2):
            cluster.join()
        partner = replicas[0].admit("a")
        callers = [Through(partner, replica) for replica in replicas]

        def load(script: str, count: int) -> float:
            with ThreadPoolExecutor(options.at_once) as threads:
                start = time.perf_counter()
                tasks = threads.map(lambda number: callers[number % 2].send("a", script), range(count))
                assert {state(task) for task in tasks} == {"COMPLETED"}
            rate = count / (time.perf_counter() - start)
            # For the last checkpoint, and for the server's statistics.
            time.sleep(2)
            return rate

        load("true", 100)
        for name, script in SCRIPTS.items():
            before, rate, after = (
                read(server, url, replicas),
                load(script, options.tasks),
                read(server, url, replicas),
            )
            print(f"{name}, at {rate:.0f} a second:")
            for counter, value in after.items():
                print(f"  {(value - before[counter]) / options.tasks:7.2f} {counter}")
        assert len(api.sent()) == options.tasks


if __name__ == "__main__":
    main()
