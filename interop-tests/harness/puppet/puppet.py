"""An A2A 1.0 agent that does what each message's `metadata.steps` say, however unwise.
Over a protocol that has no metadata, they are in the first part's data.

The official SDKs' servers are tested elsewhere. This one exists to crash, hang and talk nonsense.
With POLLED set it cannot stream, and answers "submitted" before it does anything.
"""

import json
import os
import threading
import time
import urllib.request
import uuid
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]
INSTANCE = str(uuid.uuid4())


class Puppet(ThreadingHTTPServer):
    def __init__(self, port: int = 0, polled: bool = False) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/"
        self.tasks: dict[str, Json] = {}
        self.calls: list[Json] = []
        self.polled = polled
        skill = {"id": "mimic", "name": "Mimic", "description": "Does as it is told.", "tags": ["Test"]}
        self.card: Json = {
            "name": "puppet",
            "description": "A puppet.",
            "version": "7",
            "supportedInterfaces": [
                {"url": f"{self.url}rpc", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
            ],
            "capabilities": {
                "streaming": not polled,
                "extendedAgentCard": True,
                "extensions": json.loads(os.environ.get("EXTENSIONS", "[]")),
            },
            "skills": [skill],
        }
        self.extended = {**self.card, "skills": [skill, {**skill, "id": "hidden"}]}


def said(text: str) -> Json:
    return {"messageId": str(uuid.uuid4()), "role": "ROLE_AGENT", "parts": [{"text": text}]}


class Handler(BaseHTTPRequestHandler):
    server: Puppet

    def head(self, media_type: str) -> None:
        self.send_response(200)
        self.send_header("content-type", media_type)
        self.end_headers()

    def answer(self, document: Json) -> None:
        self.head("application/json")
        self.wfile.write(json.dumps(document).encode())

    def do_GET(self) -> None:
        self.answer(self.server.card)

    def do_POST(self) -> None:
        self.body = self.rfile.read(int(self.headers["content-length"])).decode()
        call = json.loads(self.body)
        self.server.calls.append(
            {**call, "headers": {name.lower(): value for name, value in self.headers.items()}}
        )
        method, params = call["method"], call["params"]
        if method == "GetExtendedAgentCard":
            return self.answer({"result": self.server.extended})
        if method in ("GetTask", "CancelTask"):
            if method == "CancelTask":
                self.server.tasks[params["id"]]["status"] = {"state": "TASK_STATE_CANCELED"}
            return self.answer({"result": self.server.tasks[params["id"]]})

        message = params["message"]
        script = message.get("metadata") or message["parts"][0].get("data")
        usual: list[Json] = [{"echo": True}, {"state": "COMPLETED"}]
        steps = script.get("steps", usual) if isinstance(script, dict) else usual
        if "first" in steps[0]:
            urllib.request.urlopen(steps.pop(0)["first"]).close()
            steps.append({"sleep": 0})
        if "error" in steps[0]:
            return self.answer({"error": {"code": steps[0]["error"], "message": "not like that"}})
        if "reply" in steps[0]:
            return self.answer({"result": {"message": said(steps[0]["reply"])}})
        id, context = message.get("taskId", str(uuid.uuid4())), message.get("contextId", str(uuid.uuid4()))
        new = {"id": id, "contextId": context, "status": {"state": "TASK_STATE_SUBMITTED"}, "artifacts": []}
        task = self.server.tasks.setdefault(id, new)
        if method == "SendStreamingMessage":
            self.head("text/event-stream")
            self.emit(json.dumps({"task": task}))
            self.act(task, steps, self.emit)
        elif params["configuration"]["returnImmediately"]:
            self.answer({"result": {"task": task}})
            self.act_later(task, steps)
        else:
            self.act(task, steps, lambda _: None)
            self.answer({"result": {"task": task}})

    def emit(self, result: str) -> None:
        self.wfile.write(f'data: {{"jsonrpc": "2.0", "id": 1, "result": {result}}}\n\n'.encode())

    def act_later(self, task: Json, steps: list[Json]) -> None:
        threading.Thread(target=self.act, args=(task, steps, lambda _: None), daemon=True).start()

    def act(self, task: Json, steps: list[Json], emit: Callable[[str], None]) -> None:
        ids = {"taskId": task["id"], "contextId": task["contextId"]}
        for number, step in enumerate(steps):
            if "state" in step:
                task["status"] = {"state": f"TASK_STATE_{step['state']}"}
                if "text" in step:
                    task["status"]["message"] = said(step["text"]) | {"metadata": step.get("metadata", {})}
                emit(json.dumps({"statusUpdate": {**ids, "status": task["status"]}}))
            elif "echo" in step:
                seen = {"instance": INSTANCE, "body": self.body, "extensions": self.headers["a2a-extensions"]}
                task["artifacts"].append(
                    {"artifactId": str(uuid.uuid4()), "parts": [{"text": json.dumps(seen)}]}
                )
                emit(json.dumps({"artifactUpdate": {**ids, "artifact": task["artifacts"][-1]}}))
            elif "raw" in step:
                for _ in range(step.get("times", 1)):
                    emit(step["raw"].replace("IDS", json.dumps(ids)[1:-1]))
            elif "bytes" in step:
                self.wfile.write(step["bytes"].encode() * step["times"])
            elif "fetch" in step:
                urllib.request.urlopen(step["fetch"]).close()
            elif "detach" in step:
                return self.act_later(task, steps[number + 1 :])
            elif "until" in step:
                while not os.path.exists(step["until"]):
                    time.sleep(0.02)
            elif "sleep" in step:
                time.sleep(step["sleep"])
            else:
                os._exit(step["exit"])

    def log_message(self, format: str, *args: object) -> None:
        pass


if __name__ == "__main__":
    Puppet(int(os.environ["PORT"]), "POLLED" in os.environ).serve_forever()
