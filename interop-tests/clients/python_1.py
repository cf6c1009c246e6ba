"""The client of a2a-sdk 1.x behind the line protocol of `tests/stock.py`."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator
from typing import Any

import grpc
import httpx
import jwt
from a2a import types
from a2a.client import Client, ClientCallContext, ClientConfig, create_client
from a2a.client.card_resolver import parse_agent_card
from a2a.utils.errors import JSON_RPC_ERROR_CODE_MAP, A2AError
from a2a.utils.signing import SignatureVerificationError, create_signature_verifier
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.message import Message

UNARY = {
    "GetTask": ("get_task", types.GetTaskRequest),
    "ListTasks": ("list_tasks", types.ListTasksRequest),
    "CancelTask": ("cancel_task", types.CancelTaskRequest),
    "CreateTaskPushNotificationConfig": (
        "create_task_push_notification_config",
        types.TaskPushNotificationConfig,
    ),
    "GetTaskPushNotificationConfig": (
        "get_task_push_notification_config",
        types.GetTaskPushNotificationConfigRequest,
    ),
    "ListTaskPushNotificationConfigs": (
        "list_task_push_notification_configs",
        types.ListTaskPushNotificationConfigsRequest,
    ),
    "DeleteTaskPushNotificationConfig": (
        "delete_task_push_notification_config",
        types.DeleteTaskPushNotificationConfigRequest,
    ),
    "GetExtendedAgentCard": ("get_extended_agent_card", types.GetExtendedAgentCardRequest),
}
CONTEXT = ClientCallContext(
    service_parameters={"Authorization": f"Bearer {os.environ['TOKEN']}"} if "TOKEN" in os.environ else None
)
verify = create_signature_verifier(
    lambda kid, _: jwt.PyJWKSet.from_json(os.environ["JWKS"])[kid or ""], ["EdDSA"]
)


async def call(client: Client, config: ClientConfig, method: str, params: Any) -> AsyncIterator[Message]:
    match method:
        case "VerifyCard":
            verify(parse_agent_card(params))
        case "SendMessage" | "SendStreamingMessage":
            config.streaming = method == "SendStreamingMessage"
            message = ParseDict(params, types.SendMessageRequest())
            async for event in client.send_message(message, context=CONTEXT):
                yield event
        case "SubscribeToTask":
            config.streaming = True
            task = ParseDict(params, types.SubscribeToTaskRequest())
            async for event in client.subscribe(task, context=CONTEXT):
                yield event
        case _:
            name, request = UNARY[method]
            result = await getattr(client, name)(ParseDict(params, request()), context=CONTEXT)
            if result is not None:
                yield result


async def main(url: str, binding: str) -> None:
    config = ClientConfig(
        httpx_client=httpx.AsyncClient(timeout=60),
        grpc_channel_factory=grpc.aio.insecure_channel,
        supported_protocol_bindings=[binding],
    )
    verifier = verify if "JWKS" in os.environ else None
    async with await create_client(url, config, signature_verifier=verifier) as client:
        while line := await asyncio.to_thread(sys.stdin.readline):
            end = {}
            try:
                async for result in call(client, config, **json.loads(line)):
                    print(json.dumps({"result": MessageToDict(result)}), flush=True)
            except (A2AError, SignatureVerificationError) as error:
                codes = (code for kind, code in JSON_RPC_ERROR_CODE_MAP.items() if type(error) is kind)
                end = {"error": next(codes, None), "message": str(error)}
            print(json.dumps(end), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
