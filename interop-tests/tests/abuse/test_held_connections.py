"""Peers that open connections and then send too little, or read too little."""

import time

import pytest
from bare_http import RESET, head, over_http2
from benchmarks.memory import mebibytes

from harness.hub import eventually
from harness.partner import Caller, envelope, message, refusal, state
from harness.stored import sql

HALF_A_HEAD = b"POST /token HTTP/1.1\r\nhost: a\r\n"
STRANGERS = {
    "silent": (300, b""),
    "half a head": (300, HALF_A_HEAD),
    "half a body": (300, HALF_A_HEAD + b"content-length: 9\r\n\r\nhalf"),
    "answered and idle": (300, b"GET /healthz HTTP/1.1\r\nhost: a\r\n\r\n"),
    "few, with large heads": (40, HALF_A_HEAD + b"padding: " + b"x" * 60_000),
}


def announce(connect, hub, caller, size):
    """Announces a body, and returns the connection and the hub's answer: 100 if it waits for that."""
    wire = connect(hub, head(caller.request("/agents/echo/"), content_length=size, expect="100-continue"))
    return wire, wire.reply()


def until_refused(connect, hub, caller, size):
    """The connections on which the hub waits for such a body, and its refusal of the next."""
    waiting = []
    while (last := announce(connect, hub, caller, size))[1].status_code == 100:
        waiting.append(last[0])
        assert len(waiting) < 100
    return waiting, last[1]


@pytest.mark.parametrize("kind", STRANGERS)
def test_strangers_make_way_oldest_first_and_cut_off_no_partner(hub, alice, connect, kind):
    events = alice.stream("shell", message=message("sleep 60"))
    task = next(events)["task"]["id"]
    count, sent = STRANGERS[kind]
    wires = [connect(hub, sent) for _ in range(count)]
    wires[0].until_closed()
    assert hub.serves()
    alice.result("shell", "CancelTask", id=task)
    assert state(list(events)[-1]["statusUpdate"]) == "CANCELED"


def test_a_head_that_never_ends_is_refused(hub, connect):
    endless = (HALF_A_HEAD + b"padding: ").ljust(64 << 10, b"x")
    many = HALF_A_HEAD + b"a: b\r\n" * 100 + b"\r\n"
    assert [connect(hub, sent).reply().status_code for sent in (endless, many)] == [431, 431]
    assert hub.serves()


def test_one_connection_has_200_streams(hub, connect):
    wire = connect(hub, over_http2(Caller(hub.url).request("/token", b"never sent"), 201))
    reset = next(frame for frame in iter(wire.frame, None) if frame[0] == RESET)
    refused_stream = (7).to_bytes(4)
    assert reset == (RESET, 401, refused_stream) and hub.serves()


def test_a_partners_unsent_bodies_use_up_only_its_own_share(hub, alice, connect):
    flooder = alice.bearer()
    waiting, refused = until_refused(connect, hub, flooder, 2_000_000)
    assert len(waiting) == 3
    assert refusal(refused) == (429, "too_many_uploads") and refused.headers["retry-after"] == "1"
    assert hub.serves("x" * 500_000)
    waiting[0].close()
    eventually(lambda: announce(connect, hub, flooder, 2_000_000)[1].status_code == 100)


def test_strangers_unsent_bodies_keep_out_only_strangers(hub, connect):
    stranger = Caller(hub.url)
    waiting, refused = until_refused(connect, hub, stranger, 64 << 10)
    assert len(waiting) > 50
    assert refusal(refused) == (503, "too_many_uploads") and refused.headers["retry-after"] == "1"
    assert hub.serves("x" * 60_000)
    for wire in waiting:
        wire.close()
    eventually(lambda: announce(connect, hub, stranger, 64 << 10)[1].status_code == 100)


def test_a_partners_waiting_requests_leave_the_strangers_share(capped, connect):
    hub = capped('limits = { request = "2MiB", buffers = "8MiB" }')
    alice = hub.admit("shell").bearer()
    for count in range(1, 20):
        heavy = message("exec sleep 50", metadata={"a": [{"": 0}] * 350, "b": "x" * 60_000})
        request = alice.request("/agents/shell/", envelope("SendMessage", {"message": heavy}))
        connect(hub, head(request) + request.content)
        eventually(lambda count=count: sql(hub, "SELECT count(*) FROM tasks") == str(count))
    assert len(until_refused(connect, hub, Caller(hub.url), 64 << 10)[0]) > 15
    hub.kill()


def test_replies_that_nobody_reads_are_dropped_with_their_connection(hub, alice, connect):
    task = alice.send("shell", "head -c 1000000 /dev/zero | tr '\\0' x")
    asking = alice.bearer().request(f"/agents/shell/tasks/{task['id']}", method="GET")
    # It never widens HTTP/2's window of 64 KiB.
    assert len(connect(hub, over_http2(asking, 12)).until_closed()) < 100_000
    assert hub.serves()


@pytest.mark.long
def test_each_deadline_ends_a_peer_that_dawdles(capped, connect):
    hub = capped("")
    alice = hub.admit("shell").bearer()
    task = alice.send("shell", "head -c 15000000 /dev/zero | tr '\\0' x")
    start = time.monotonic()
    reader = connect(hub, head(alice.request(f"/agents/shell/tasks/{task['id']}", method="GET")))
    silent, slow_head = connect(hub), connect(hub, HALF_A_HEAD)
    slow_body = connect(hub, HALF_A_HEAD + b"content-length: 999\r\n\r\n")
    for _ in range(11):
        time.sleep(5)
        slow_head.socket.sendall(b"x")
        slow_body.socket.sendall(b"x")
        assert hub.serves()
    assert refusal(slow_body.reply()) == (408, "request_too_slow") and 60 <= time.monotonic() - start < 70
    assert silent.until_closed() == slow_head.until_closed() == b"" and 75 <= time.monotonic() - start < 85
    assert 0 < len(reader.until_closed()) < 15_000_000


@pytest.mark.long
def test_the_default_limits_hold_gigabytes_of_bodies_and_replies_to_a_cap(capped, connect):
    # The cap counts the half of each reply's buffer that is never touched.
    hub = capped("", mebibytes=3072)
    alice, bob = hub.admit("echo").bearer(), hub.admit("shell").bearer()
    waiting, refused = until_refused(connect, hub, alice, 16 << 20)
    assert len(waiting) == 23 and refusal(refused) == (429, "too_many_uploads")
    for wire in waiting:
        wire.socket.sendall(bytes((16 << 20) - 1))
    task = bob.send("shell", "head -c 15000000 /dev/zero | tr '\\0' x")
    asking = bob.request("/agents/shell/", envelope("GetTask", {"id": task["id"]}))
    readers = []
    for _ in range(150):
        readers.append(connect(hub, head(asking) + asking.content))
        assert readers[-1].file.read(12) == b"HTTP/1.1 200"
    assert len(readers[0].until_closed()) < 15_000_000 and hub.serves()
    assert mebibytes(hub.process.pid, "VmHWM", "status") < 4 * 512
