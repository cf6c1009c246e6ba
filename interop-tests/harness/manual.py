"""Follows a page of the manual as its reader would.

A `sh` block is typed into one shell. A `text` block after it is what the reader then sees, among other lines,
with `…` for anything. Any other block is an edit, and the sentence before it says "add … to `FILE`:" or
"save … as `FILE`:". A command may fail only if it is the last of its block and an `error[…]` is shown.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.hub import BINARY, CHECKOUT, eventually, is_running
from harness.postgres import free_port
from harness.upstream import Seen, Upstream, certificates

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]
SECRET = "ghp_only-the-broker-knows-this"
OUTSIDE_HOSTS = ["api.github.com", "shop.example.com"]
FIXED_PORTS = ["7420", "7421"]
# Building, installing and running the tests have tests of their own.
LEFT_OUT = [
    "cargo run --release -- demo",
    "interop-tests/run",
    "cargo install --locked --path ../lazaret/hub",
]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass
class Block:
    language: str
    text: str
    # The paragraph before it, on one line.
    lead: str

    def commands(self) -> list[str]:
        return [re.sub(r" +# .*", "", line) for line in self.text.replace("\\\n", "").splitlines()]


def blocks(markdown: str) -> list[Block]:
    return [
        Block(found[1], found[2], " ".join(markdown[: found.start()].strip().split("\n\n")[-1].split()))
        for found in FENCE.finditer(markdown)
    ]


def links(page: Path) -> list[tuple[Path, str]]:
    """The file and the anchor of each relative link."""
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    targets = [it.partition("#") for it in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in it]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in targets]


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_shown(expected: str, output: str) -> bool:
    """Whether the lines come in this order, however their columns are spaced."""
    lines = (" ".join(line.split()) for line in output.splitlines())
    patterns = [".*".join(map(re.escape, " ".join(it.split()).split("…"))) for it in expected.splitlines()]
    return all(any(re.fullmatch(pattern, line) for line in lines) for pattern in patterns)


class Outside(Upstream):
    """Answers as GitHub does, and repeats the credential so that a leak would show."""

    def answer(self, request: Seen) -> tuple[int, object]:
        facts = {"title": f"Sent {request.headers['authorization']}", "stargazers_count": 7}
        return 200, json.dumps([facts] if request.path.endswith("/issues") else facts, indent=2).encode()


class Reader:
    """One shell in an empty folder, whose fixed ports and outside hosts lead to loopback."""

    def __init__(self, scratch: Path, shell: "subprocess.Popen[str]", outside: Outside, ca: Path) -> None:
        self.folder, self.screen, self.typed = scratch / "work", scratch / "screen", scratch / "typed"
        self.shell, self.outside = shell, outside
        self.jobs: list[int] = []
        host = outside.address
        self.swaps = dict.fromkeys(OUTSIDE_HOSTS, host)
        self.swaps |= {f"127.0.0.1:{port}": f"127.0.0.1:{free_port()}" for port in FIXED_PORTS}
        self.reach = f'allow_private = ["{host}"]\nca_files = ["{ca}"]\n'
        self.screen.touch()

    def swap(self, text: str) -> str:
        for written, used in self.swaps.items():
            text = text.replace(written, used)
        unknown = set(re.findall(r"https?://([\w.-]+)", text)) - {"127.0.0.1"}
        assert not unknown, f"nothing on loopback stands in for {unknown}"
        return text

    def type(self, command: str) -> int:
        """Runs a command. One in the background is given until its first line, as a reader would give it."""
        assert self.shell.stdin and self.shell.stdout
        before = len(self.screen.read_text())
        self.typed.write_text(f"{SECRET}\n" if " secret set " in command else "")
        line = f"{{ {self.swap(command)}\n}} <'{self.typed}' >>'{self.screen}' 2>&1; echo $? $!"
        print(line, file=self.shell.stdin, flush=True)
        status, *job = map(int, self.shell.stdout.readline().split())
        if command.endswith("&"):
            self.jobs += job
            eventually(lambda: "\n" in self.screen.read_text()[before:])
        # Unlike `rglob`, this passes over a folder that a hub removes meanwhile.
        walk = os.walk(self.folder)
        for config in [Path(top, "lazaret.toml") for top, _, names in walk if "lazaret.toml" in names]:
            if not (text := config.read_text()).startswith(self.reach):
                config.write_text(self.reach + self.swap(text))
        return status

    def edit(self, block: Block) -> None:
        found = re.search(r"\b(add|save)\b[^.]* (?:to|as) `([^`]+)`:$", block.lead, re.IGNORECASE)
        assert found, f"what is to be done with the block after {block.lead!r}?"
        path = self.folder / found[2]
        earlier = f"{path.read_text()}\n" if found[1].lower() == "add" else ""
        path.write_text(earlier + self.swap(block.text))

    def follow(self, markdown: str) -> None:
        every = blocks(markdown)
        for block, after in zip(every, [*every[1:], None], strict=True):
            if block.language == "sh":
                self.run(block, after.text if after and after.language == "text" else "")
            elif block.language != "text":
                self.edit(block)

    def run(self, block: Block, shown: str) -> None:
        before = len(self.screen.read_text())
        statuses = [self.type(command) for command in block.commands() if command not in LEFT_OUT]
        output = self.screen.read_text()[before:]
        if "error[" in shown:
            assert statuses.pop() == 1, block.text + output
        assert not any(statuses), block.text + output
        assert is_shown(self.swap(shown), output), f"{block.text}should show\n{shown}and shows\n{output}"


@contextlib.contextmanager
def reading(scratch: Path) -> Iterator[Reader]:
    (scratch / "work").mkdir()
    (scratch / "bin").mkdir()
    (scratch / "bin/lazaret").symlink_to(BINARY.resolve())
    made = certificates(scratch / "tls")
    environment = {"PATH": f"{scratch}/bin:/usr/bin:/bin", "HOME": str(scratch), "LC_ALL": "C.UTF-8"}
    with (
        Outside(made) as outside,
        subprocess.Popen(
            ["bash", "-o", "pipefail"],
            cwd=scratch / "work",
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as shell,
    ):
        reader = Reader(scratch, shell, outside, made.ca)
        try:
            yield reader
        finally:
            os.killpg(shell.pid, signal.SIGTERM)
            eventually(lambda: not any(map(is_running, reader.jobs)))
