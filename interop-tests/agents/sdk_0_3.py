"""The agent of `sdk_1.py`, on a2a-sdk 0.3.

usage: sdk_0_3.py [--binding JSONRPC|HTTP+JSON]
It listens on $PORT, or on a free port, and prints its URL.
"""

import argparse
import asyncio
import os
import socket

import uvicorn
from a2a import types, utils
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.apps import A2ARESTFastAPIApplication, A2AStarletteApplication
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater


def text(content: str) -> list[types.Part]:
    return [types.Part(types.TextPart(text=content))]


class Actor(AgentExecutor):
    def __init__(self) -> None:
        self.held: dict[str | None, str] = {}
        self.canceled: list[str] = []

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.message and context.task_id and context.context_id
        verb, _, rest = context.get_user_input().partition(" ")
        if verb in ("say", "canceled"):
            answer = rest if verb == "say" else str(rest in self.canceled)
            await event_queue.enqueue_event(utils.new_agent_text_message(answer, context.context_id))
            return
        if not context.current_task:
            await event_queue.enqueue_event(utils.new_task(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        remark = task.new_agent_message(text(rest))
        match verb:
            case "ask":
                await task.requires_input(remark, final=True)
            case "login":
                await task.requires_auth(remark, final=True)
            case "reject":
                await task.reject(remark)
            case "fail":
                await task.failed(remark)
            case "hold":
                self.held[context.task_id] = rest
                await task.add_artifact(text(rest))
                await asyncio.Event().wait()
            case "spell":
                for at, letter in enumerate(rest):
                    last = at == len(rest) - 1
                    await task.add_artifact(text(letter), "letters", append=at > 0, last_chunk=last)
                await task.complete()
            case _:
                await task.add_artifact(context.message.parts)
                await task.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.task_id and context.context_id
        self.canceled.append(self.held.pop(context.task_id, ""))
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--binding", default="JSONRPC")
    binding = parser.parse_args().binding

    listener = socket.create_server(("127.0.0.1", int(os.environ.get("PORT", 0))))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    card = types.AgentCard(
        name="actor",
        description="Obéit au premier mot.",
        version="2.3.4",
        url=url,
        preferred_transport=binding,
        capabilities=types.AgentCapabilities(streaming=True),
        default_input_modes=["*/*"],
        default_output_modes=["*/*"],
        skills=[types.AgentSkill(id="act", name="Act", description="Plays a part.", tags=["theatre"])],
    )
    server = A2AStarletteApplication if binding == "JSONRPC" else A2ARESTFastAPIApplication
    app = server(card, DefaultRequestHandler(Actor(), InMemoryTaskStore())).build()
    print(url, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


if __name__ == "__main__":
    main()
