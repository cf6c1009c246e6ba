"""An agent on a2a-sdk 1.x that does what the first word of a message names.

usage: sdk_1.py [--binding JSONRPC|HTTP+JSON] [--no-streaming] [--key PEM [--algorithm A]] [--token T]
It listens on $PORT, or on a free port, and prints its URL.
"""

import argparse
import asyncio
import os
import socket
from pathlib import Path

import uvicorn
from a2a import helpers, types
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.utils.signing import ProtectedHeader, create_agent_card_signer
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send


class Actor(AgentExecutor):
    def __init__(self) -> None:
        self.held: dict[str | None, str] = {}
        self.canceled: list[str] = []

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.message and context.task_id and context.context_id
        verb, _, rest = context.get_user_input().partition(" ")
        if verb in ("say", "canceled"):
            text = rest if verb == "say" else str(rest in self.canceled)
            await event_queue.enqueue_event(helpers.new_text_message(text, context_id=context.context_id))
            return
        if not context.current_task:
            await event_queue.enqueue_event(helpers.new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        remark = task.new_agent_message([types.Part(text=rest)])
        match verb:
            case "ask":
                await task.requires_input(remark)
            case "login":
                await task.requires_auth(remark)
            case "reject":
                await task.reject(remark)
            case "fail":
                await task.failed(remark)
            case "hold":
                self.held[context.task_id] = rest
                await task.add_artifact([types.Part(text=rest)])
                await asyncio.Event().wait()
            case "spell":
                for at, letter in enumerate(rest):
                    parts, last = [types.Part(text=letter)], at == len(rest) - 1
                    await task.add_artifact(parts, artifact_id="letters", append=at > 0, last_chunk=last)
                await task.complete()
            case _:
                await task.add_artifact(list(context.message.parts))
                await task.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.task_id and context.context_id
        self.canceled.append(self.held.pop(context.task_id, ""))
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def guarded(app: ASGIApp, token: str) -> ASGIApp:
    """Asks for the token everywhere but at the card."""

    async def check(scope: Scope, receive: Receive, send: Send) -> None:
        public = scope["type"] != "http" or scope["path"].startswith("/.well-known/")
        allowed = public or Headers(scope=scope).get("authorization") == f"Bearer {token}"
        await (app if allowed else Response(status_code=401))(scope, receive, send)

    return check


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--binding", default="JSONRPC")
    parser.add_argument("--streaming", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--key", type=Path)
    parser.add_argument("--algorithm", default="ES256")
    parser.add_argument("--token")
    options = parser.parse_args()

    listener = socket.create_server(("127.0.0.1", int(os.environ.get("PORT", 0))))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    card = types.AgentCard(
        name="actor",
        description="Obéit au premier mot.",
        version="2.3.4",
        supported_interfaces=[
            types.AgentInterface(url=url, protocol_binding=options.binding, protocol_version="1.0")
        ],
        capabilities=types.AgentCapabilities(streaming=options.streaming),
        default_input_modes=["*/*"],
        default_output_modes=["*/*"],
        skills=[types.AgentSkill(id="act", name="Act", description="Plays a part.", tags=["theatre"])],
    )
    if options.key:
        header = ProtectedHeader(alg=options.algorithm, kid="actor", typ="JOSE", jku=None)
        card = create_agent_card_signer(options.key.read_bytes(), header)(card)
    handler = DefaultRequestHandler(Actor(), InMemoryTaskStore(), card)
    routes = (
        create_jsonrpc_routes(handler, "/") if options.binding == "JSONRPC" else create_rest_routes(handler)
    )
    app = Starlette(routes=[*create_agent_card_routes(card), *routes])
    config = uvicorn.Config(guarded(app, options.token) if options.token else app, log_level="warning")
    print(url, flush=True)
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main()
