"""The README and the guides do what they say, and the manual's links lead somewhere."""

import re

import pytest

from harness.hub import CHECKOUT
from harness.manual import LEFT_OUT, PAGES, SECRET, anchors, blocks, is_shown, links, reading

README = CHECKOUT / "README.md"
GUIDES = CHECKOUT / "docs/guides"


@pytest.fixture
def reader(tmp_path):
    with reading(tmp_path) as reader:
        yield reader


def assert_only_upstream_saw_the_secret(reader):
    reader.type("kill %1; wait")
    assert [seen.headers["authorization"] for seen in reader.outside.seen] == [f"Bearer {SECRET}"]
    assert SECRET not in reader.screen.read_text()
    for path in reader.folder.rglob("*"):
        assert not path.is_file() or SECRET.encode() not in path.read_bytes(), path


def test_the_readme(reader):
    reader.follow(README.read_text())
    assert reader.type('lazaret sandbox exec "$(lazaret sandbox spawn issues)" -- env') == 0
    assert is_shown(f'"title": "Sent Bearer {"*" * len(SECRET)}",\nTOKEN=…', reader.screen.read_text())
    assert_only_upstream_saw_the_secret(reader)


def test_the_readmes_walk_takes_six_commands_and_one_edit():
    walk = blocks(README.read_text().split("\n## ")[1])
    lines = [line for block in walk if block.language == "sh" for line in block.commands()]
    commands = [command for line in lines for command in re.split(r"&&|\|\|?|;|\$\(|`|& ", line)]
    assert len(commands) <= 6
    assert commands[0].startswith("cargo install") and commands[-1].startswith("lazaret call")
    assert [block.language for block in walk if block.language not in ("sh", "text")] == ["toml"]


def test_what_is_left_out_is_in_the_readme():
    assert set(LEFT_OUT) <= {line for block in blocks(README.read_text()) for line in block.commands()}


def test_the_authors_guide(reader):
    reader.follow((GUIDES / "author.md").read_text())
    assert_only_upstream_saw_the_secret(reader)


@pytest.mark.parametrize("guide", sorted({path.stem for path in GUIDES.glob("*.md")} - {"author"}))
def test_the_other_guides(reader, guide):
    reader.follow((GUIDES / f"{guide}.md").read_text())
    assert reader.outside.seen == []


@pytest.mark.parametrize(
    "page",
    [
        "```sh\nlazaret no-such-command\n```",
        "```sh\necho one; echo two\n```\n\n```text\ntwo\none\n```",
        "```sh\necho 'error[x]: y'\n```\n\n```text\nerror[x]: y\n```",
        "Here is a file:\n\n```toml\na = 1\n```",
    ],
)
def test_a_page_that_is_wrong_fails(reader, page):
    with pytest.raises(AssertionError):
        reader.follow(page)


def test_every_link_resolves():
    broken = [
        f"{page.relative_to(CHECKOUT)}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken, "\n".join(broken)


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {README} - {target for target, _ in links(README)} == set()
