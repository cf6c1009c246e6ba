"""The client of a2a-sdk 0.3 behind the line protocol of `tests/stock.py`, in that version's terms."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator
from typing import Any

import httpx
import jwt
from a2a import types
from a2a.client import BaseClient, ClientConfig, ClientFactory
from a2a.client.errors import A2AClientError, A2AClientJSONRPCError
from a2a.utils.signing import SignatureVerificationError, create_signature_verifier
from pydantic import BaseModel

verify = create_signature_verifier(
    lambda kid, _: jwt.PyJWKSet.from_json(os.environ["JWKS"])[kid or ""], ["EdDSA"]
)


async def call(
    client: BaseClient, config: ClientConfig, method: str, params: Any
) -> AsyncIterator[BaseModel]:
    match method:
        case "VerifyCard":
            verify(types.AgentCard.model_validate(params))
        case "message/send" | "message/stream":
            config.streaming = method == "message/stream"
            send = types.MessageSendParams.model_validate(params)
            async for event in client.send_message(send.message, configuration=send.configuration):
                yield event if isinstance(event, types.Message) else event[1] or event[0]
        case "tasks/resubscribe":
            config.streaming = True
            async for task, update in client.resubscribe(types.TaskIdParams.model_validate(params)):
                yield update or task
        case "tasks/get":
            yield await client.get_task(types.TaskQueryParams.model_validate(params))
        case "tasks/cancel":
            yield await client.cancel_task(types.TaskIdParams.model_validate(params))
        case "tasks/pushNotificationConfig/set":
            yield await client.set_task_callback(types.TaskPushNotificationConfig.model_validate(params))
        case "tasks/pushNotificationConfig/get":
            wanted = types.GetTaskPushNotificationConfigParams.model_validate(params)
            yield await client.get_task_callback(wanted)
        case "agent/getAuthenticatedExtendedCard":
            yield await client.get_card()
        case _:
            raise ValueError(f"there is no method {method}")


async def main(url: str, binding: str) -> None:
    headers = {"Authorization": f"Bearer {os.environ['TOKEN']}"} if "TOKEN" in os.environ else {}
    config = ClientConfig(
        httpx_client=httpx.AsyncClient(headers=headers, timeout=60), supported_transports=[binding]
    )
    client = await ClientFactory.connect(url, config)
    assert isinstance(client, BaseClient)
    while line := await asyncio.to_thread(sys.stdin.readline):
        end = {}
        try:
            async for result in call(client, config, **json.loads(line)):
                print(json.dumps({"result": result.model_dump(mode="json", exclude_none=True)}), flush=True)
        except (A2AClientError, SignatureVerificationError) as error:
            code = error.error.code if isinstance(error, A2AClientJSONRPCError) else None
            end = {"error": code, "message": str(error)}
        print(json.dumps(end), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
