"""An A2A 1.0 server with one thread that keeps connections open. It answers each message with the port
that it came from and the texts that it has had, or hangs up on the first "drop once"."""

import json
import os
from http.server import BaseHTTPRequestHandler, HTTPServer

PORT = int(os.environ["PORT"])
INTERFACE = {"url": f"http://127.0.0.1:{PORT}/", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
CARD = {"name": "a", "description": "A.", "version": "1", "supportedInterfaces": [INTERFACE], "skills": []}
heard: list[str] = []


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self, document: object) -> None:
        body = json.dumps(document).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    def do_GET(self) -> None:
        self.answer(CARD | {"capabilities": {}})

    def do_POST(self) -> None:
        call = json.loads(self.rfile.read(int(self.headers["content-length"])))
        heard.append(call["params"]["message"]["parts"][0]["text"])
        if heard[-1] == "drop once" and heard.count("drop once") == 1:
            self.close_connection = True
            return
        parts = [{"data": {"port": self.client_address[1], "heard": heard}}]
        self.answer({"result": {"message": {"messageId": "m", "role": "ROLE_AGENT", "parts": parts}}})


HTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
