"""Makes one A2A call in each binding, down at the level of HTTP."""

import contextlib
import json
import re

import grpc
import httpx
from a2a.types import a2a_pb2
from google.protobuf import json_format, message_factory
from google.rpc import error_details_pb2, status_pb2

from harness.partner import HTTP, Caller, Json, envelope, refusal

SERVICE = "lf.a2a.v1.A2AService"
ACCEPTED = "accepted"


def jsonrpc(caller: Caller, path: str, method: str, params: Json) -> str:
    """The hub's code for the refusal, or `ACCEPTED`. So do the others."""
    response = HTTP.send(caller.request(path, envelope(method, params)), stream=True)
    return outcome(response)


def rest(caller: Caller, agent: str, route: str, params: Json) -> str:
    verb, path = re.sub(r"\{(\w+)\}", lambda name: params[name[1]], route).split()
    body = json.dumps(params).encode() if verb == "POST" else b""
    return outcome(HTTP.send(caller.request(f"/agents/{agent}/{path}", body, verb), stream=True))


def outcome(response: httpx.Response) -> str:
    with contextlib.closing(response):
        if response.headers["content-type"] == "text/event-stream":
            # In 0.3, a streaming method is refused in its first event.
            first = next(line for line in response.iter_lines() if line.startswith("data:"))
            response = httpx.Response(200, content=first.removeprefix("data:"))
        return refusal(response)[1] if "error" in json.loads(response.read()) else ACCEPTED


def over_grpc(caller: Caller, prefix: str, method: str, params: Json) -> Json | str:
    """The first reply, or the hub's code."""
    described = a2a_pb2.DESCRIPTOR.services_by_name["A2AService"].methods_by_name[method]
    request, reply = (
        message_factory.GetMessageClass(kind) for kind in (described.input_type, described.output_type)
    )
    message = json_format.ParseDict(params, request(), ignore_unknown_fields=True).SerializeToString()
    path = f"{prefix}/{SERVICE}/{method}"
    headers = caller.request(path, b"\0" + len(message).to_bytes(4) + message).headers
    metadata = [
        (name, value) for name, value in headers.items() if re.match("a2a|auth|laz|sig|content-dig", name)
    ]
    with grpc.insecure_channel(
        caller.url.removeprefix("http://"), [("grpc.enable_http_proxy", 0)]
    ) as channel:
        try:
            first = next(channel.unary_stream(path)(message, metadata=metadata, timeout=60))
        except grpc.RpcError as error:
            status = status_pb2.Status.FromString(dict(error.trailing_metadata())["grpc-status-details-bin"])
            return str(error_details_pb2.ErrorInfo.FromString(status.details[0].value).metadata["code"])
    return dict(json_format.MessageToDict(reply.FromString(first)))
