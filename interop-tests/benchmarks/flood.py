"""An admitted partner's time to its first artifact, with and without a flood of bad evidence."""

import itertools
import multiprocessing
import os
import socket
import tempfile
import time
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.first_artifact import CONFIG, PAUSE, WARM_UP, report, time_task
from harness.attesting import Exchange
from harness.hub import TRIAL, Hub
from harness.partner import refusal

GUARDED = f'[agents.guarded]\ndescription = "Echo."\ncommand = ["cat"]\nattestation = "trial"\n{TRIAL}'
ATTESTERS, SPELLS, ROUNDS = 24, 5, 30
TARGET = 1.2


def flood(exchanges: list[Exchange], orders: Connection) -> None:
    """Sends good evidence under nonces that it is not bound to, between one order and the next."""
    # On a small machine the sender would otherwise be what slows the partner.
    os.nice(19)
    turns = itertools.cycle(exchanges)
    while orders.recv():
        answers: Counter[str] = Counter()
        while not orders.poll():
            exchange = next(turns)
            exchange.body["nonce"] = exchange.partner.post(f"{exchange.path}/challenge").json()["nonce"]
            answers[refusal(exchange.submit())[1]] += 1
        orders.recv()
        orders.send(answers)


def measure(hub: Hub) -> bool:
    partner = hub.admit("echo")
    exchanges = [Exchange(hub, hub.admit("guarded")) for _ in range(ATTESTERS)]
    orders, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=flood, args=(exchanges, theirs), daemon=True).start()
    quiet, flooded, answers, seconds = [], [], Counter[str](), 0.0
    with socket.create_connection(("127.0.0.1", hub.port), timeout=30) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def once() -> float:
            time.sleep(PAUSE)
            return time_task(connection, partner, "hello")

        for _ in range(WARM_UP):
            once()
        for _ in range(SPELLS):
            quiet += [once() for _ in range(ROUNDS)]
            start = time.perf_counter()
            orders.send(True)
            flooded += [once() for _ in range(ROUNDS)]
            orders.send(True)
            answers += orders.recv()
            seconds += time.perf_counter() - start
    orders.send(False)
    ratio = report("during the flood", flooded) / report("with no flood", quiet)
    print(f"{answers.total() / seconds:.0f} submissions a second, refused as {dict(answers)}")
    print(f"ratio of the medians: {ratio:.2f} (target: at most {TARGET})")
    return ratio <= TARGET


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        hub = Hub(Path(folder), CONFIG + GUARDED).start()
        try:
            reached = measure(hub)
        finally:
            hub.stop()
    raise SystemExit(0 if reached else "a target was missed")


if __name__ == "__main__":
    main()
