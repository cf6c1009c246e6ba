"""An agent on the official ANP SDK, whose own verifier checks every call. It prints its port."""

import secrets
import socket
from typing import Any

import uvicorn
from anp.authentication import DidWbaVerifierConfig
from anp.openanp import AgentConfig, Context, anp_agent, interface
from anp.openanp.middleware import create_auth_middleware
from fastapi import FastAPI


@anp_agent(AgentConfig(name="Hotel", did="did:wba:hotel.example:agent", prefix="/hotel"))
class Hotel:
    @interface
    async def search(self, city: str, ctx: Context, nights: int = 1) -> dict[str, Any]:
        """Finds rooms."""
        return {"city": city, "nights": nights, "caller": ctx.did, "scheme": ctx.auth_result["auth_scheme"]}

    @interface(mode="link")
    async def greet(self, name: str) -> str:
        """Says hello."""
        return f"Hello, {name}."

    @interface
    async def fail(self) -> str:
        """Breaks."""
        raise RuntimeError("the database password is hunter2")


if __name__ == "__main__":
    secret, app = secrets.token_hex(32), FastAPI()
    config = DidWbaVerifierConfig(jwt_private_key=secret, jwt_public_key=secret, jwt_algorithm="HS256")
    app.middleware("http")(create_auth_middleware(config))
    app.include_router(Hotel.router())  # type: ignore[attr-defined]
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
