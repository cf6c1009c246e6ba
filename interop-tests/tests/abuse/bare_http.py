"""HTTP by hand, for what no well-behaved client will do."""

import contextlib
import http.client
import socket

import httpx

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
HEADERS, RESET, SETTINGS = 1, 3, 4


def head(request: httpx.Request, **more: object) -> bytes:
    headers = {**request.headers, **{name.replace("_", "-"): value for name, value in more.items()}}
    lines = [f"{request.method} {request.url.path} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def frame(kind: int, flags: int = 0, stream: int = 0, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def over_http2(request: httpx.Request, count: int) -> bytes:
    """Opens a connection, and so many streams with this head. One that has a body never sends it."""

    def literal(text: str) -> bytes:
        rest = len(text) - 127
        size = [len(text)] if rest < 0 else [127, rest & 127 | 128, rest >> 7]
        return bytes(size) + text.encode()

    fields = {":method": request.method, ":scheme": "http", ":path": request.url.path}
    fields |= {name: value for name, value in request.headers.items() if name != "connection"}
    block = b"".join(b"\0" + literal(name) + literal(value) for name, value in fields.items())
    streams = (frame(HEADERS, 4 if request.content else 5, 2 * n + 1, block) for n in range(count))
    return PREFACE + frame(SETTINGS) + frame(SETTINGS, 1) + b"".join(streams)


class Wire:
    def __init__(self, port: int, sent: bytes) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=30)
        self.file = self.socket.makefile("rb")
        # The hub may already have closed it to make room.
        with contextlib.suppress(ConnectionError):
            self.socket.sendall(sent)

    def reply(self) -> httpx.Response:
        """The next HTTP/1.1 reply, with its body if that has a length."""
        status, headers = int(self.file.readline().split()[1]), http.client.parse_headers(self.file)
        body = self.file.read(int(headers.get("content-length", 0)))
        return httpx.Response(status, headers=headers.items(), content=body)

    def frame(self) -> tuple[int, int, bytes]:
        """The next HTTP/2 frame's kind, stream and payload."""
        start = self.file.read(9)
        assert start, "the hub closed the connection"
        return start[3], int.from_bytes(start[5:]), self.file.read(int.from_bytes(start[:3]))

    def until_closed(self) -> bytes:
        """All that arrives before the hub closes it. It fails if the hub does not."""
        pieces = []
        with contextlib.suppress(ConnectionResetError):
            while piece := self.file.read1(1 << 20):
                pieces.append(piece)
        return b"".join(pieces)

    def close(self) -> None:
        self.file.close()
        self.socket.close()
