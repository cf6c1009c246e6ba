"""The official ACP SDK's client. It talks as `tests/stock.py` describes.

A `method` is one of the client's own. `token` is a bearer token, and `session` a session's id.
"""

import asyncio
import inspect
import json
import sys
from collections.abc import AsyncIterator
from typing import Any

from acp_sdk.client import Client
from acp_sdk.models import ACPError, Message, MessageAwaitResume, Session


async def call(url: str, method: str, params: dict[str, Any]) -> AsyncIterator[Any]:
    token, session = params.pop("token"), params.pop("session", None)
    if isinstance(params.get("input"), list):
        params["input"] = [Message.model_validate(message) for message in params["input"]]
    if "await_resume" in params:
        params["await_resume"] = MessageAwaitResume.model_validate(params["await_resume"])
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with Client(
        base_url=url, headers=headers, session=Session.model_validate({"id": session}) if session else None
    ) as client:
        made = getattr(client, method)(**params)
        if inspect.isawaitable(made):
            yield await made
        else:
            async for item in made:
                yield item


async def main(url: str) -> None:
    while line := await asyncio.to_thread(sys.stdin.readline):
        end = {}
        try:
            async for result in call(url, **json.loads(line)):
                print(json.dumps({"result": result and result.model_dump(mode="json")}), flush=True)
        except ACPError as error:
            said = error.error.model_dump(mode="json")
            end = {"error": [said["code"], said["data"]["code"]], "message": said["message"]}
        print(json.dumps(end), flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
