"""An A2A 1.0 agent whose memory and files can be told apart.

It runs each message's text as a shell script, and then waits for input unless the message's metadata say
`done`. Its status message says what it holds in memory. With TASKS set it keeps its tasks in that file,
and so knows them after it has started afresh.

It speaks HTTP on a bare socket, because importing `http.server` takes half a minute under emulation.
"""

from __future__ import annotations

import _thread
import json
import os
import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from io import BufferedRWPair

    from harness.partner import Json

FILE = os.environ.get("TASKS", "")
TASKS: dict[str, Json] = {}
HEARD: list[str] = []
CARD = {
    "name": "keeper",
    "description": "Remembers.",
    "version": "1",
    "supportedInterfaces": [{"url": "/", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}],
    "capabilities": {"streaming": True},
    "skills": [],
}


def new_id() -> str:
    return os.urandom(16).hex()


def run(script: str) -> str:
    read, write = os.pipe()
    child = os.posix_spawnp(
        "sh", ["sh", "-c", script], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, write, 1)]
    )
    os.close(write)
    with open(read) as printed:
        out = printed.read()
    os.waitpid(child, 0)
    return out


def answer(peer: BufferedRWPair, document: object) -> None:
    peer.write(b"HTTP/1.0 200 OK\r\ncontent-type: application/json\r\n\r\n" + json.dumps(document).encode())


def emit(peer: BufferedRWPair, task: Json, state: str, **status: object) -> None:
    task["status"] = {"state": f"TASK_STATE_{state}", **status}
    if FILE:
        with open(FILE, "w") as file:
            json.dump(TASKS, file)
    peer.write(f"data: {json.dumps({'result': {'task': task}})}\n\n".encode())
    peer.flush()


def handle(peer: BufferedRWPair, call: Json) -> None:
    message = call["params"].get("message")
    id = message.get("taskId") if message else call["params"]["id"]
    if id and id not in TASKS:
        return answer(peer, {"error": {"code": -32001, "message": "Task not found"}})
    if not message:
        if call["method"] == "CancelTask":
            TASKS[id]["status"] = {"state": "TASK_STATE_CANCELED"}
        return answer(peer, {"result": TASKS[id]})

    id = id or new_id()
    task = TASKS.setdefault(id, {"id": id, "contextId": message["contextId"]})
    peer.write(b"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
    emit(peer, task, "WORKING")
    HEARD.append(script := message["parts"][0]["text"])
    seen = {"heard": HEARD, "out": run(script), "task": id, "context": task["contextId"]}
    said = {"messageId": new_id(), "role": "ROLE_AGENT", "parts": [{"text": json.dumps(seen)}]}
    emit(peer, task, "COMPLETED" if message.get("metadata") else "INPUT_REQUIRED", message=said)


def serve(connection: socket.socket) -> None:
    with connection, connection.makefile("rwb") as peer:
        first, length = peer.readline(), 0
        while line := peer.readline().strip().lower():
            if line.startswith(b"content-length:"):
                length = int(line.split(b":")[1])
        if length:
            handle(peer, json.loads(peer.read(length)))
        elif first:
            answer(peer, {"heard": HEARD} if b"/heard" in first else CARD)


if __name__ == "__main__":
    if os.path.exists(FILE):
        with open(FILE) as kept:
            TASKS = json.load(kept)
    listener = socket.create_server(("127.0.0.1", int(os.environ["PORT"])))
    while True:
        _thread.start_new_thread(serve, (listener.accept()[0],))
