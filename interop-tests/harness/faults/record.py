"""What a run has found, and the threads that find it."""

import json
import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

# For what must happen once every fault is healed. Only a run that fails waits this long.
PATIENCE = 60


def say(text: str) -> None:
    """With the time as the nodes' own logs give it."""
    print(f"{datetime.now(UTC):%H:%M:%S.%f}"[:-3], f"{text}\n", end="", flush=True)


def within(seconds: float, probe: Callable[[], object]) -> bool:
    deadline = time.monotonic() + seconds
    while not probe():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


class Record:
    def __init__(self) -> None:
        self.figures: Counter[str] = Counter()
        self.broken: defaultdict[str, list[str]] = defaultdict(list)
        self.lock = threading.Lock()
        self.threads: list[threading.Thread] = []
        # No new work is begun after the first, and none is waited for after the second.
        self.closing, self.over = threading.Event(), threading.Event()

    def count(self, figure: str, more: int = 1) -> None:
        with self.lock:
            self.figures[figure] += more

    def most(self, figure: str, value: int) -> None:
        with self.lock:
            self.figures[figure] = max(self.figures[figure], value)

    def expect(self, promise: str, holds: object, otherwise: str) -> bool:
        if not holds:
            say(f"BROKEN {promise}: {otherwise}")
            with self.lock:
                self.broken[promise].append(otherwise)
        return bool(holds)

    def spawn(self, work: Callable[[], object]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Exception:
                self.expect("run", False, traceback.format_exc())

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        self.threads.append(thread)
        return thread

    def repeat(self, pause: float, work: Callable[[], object]) -> None:
        def repeating() -> None:
            while not self.closing.wait(pause):
                work()

        self.spawn(repeating)

    def close(self) -> None:
        self.closing.set()
        within(PATIENCE, lambda: not any(thread.is_alive() for thread in self.threads))
        self.over.set()
        for thread in self.threads:
            thread.join()

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"figures": self.figures, "broken": self.broken}))
