"""An MCP server over HTTP, written on no SDK, so that it can send what an SDK would refuse to."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Peer(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        self.tools = [{"name": "act", "inputSchema": {"type": "object"}}]
        self.answer = {"result": {"content": [{"type": "text", "text": "fine"}]}}
        self.call_status = 200
        self.refusal = None  # a status for every request
        self.lost_session_status = 404
        self.sessions = set()
        self.calls = []
        self.intercept = lambda handler, request: False  # true if it has answered the request
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client may hang up at any time."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        peer, session = self.server, self.headers["mcp-session-id"]
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        reply = {"jsonrpc": "2.0", "id": request.get("id")}
        if peer.intercept(self, request):
            return
        if peer.refusal:
            self.send(peer.refusal, reply | _error(f"Not {self.headers['authorization']}"))
        elif request["method"] == "initialize":
            peer.sessions.add(session := uuid.uuid4().hex)
            result = {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "peer", "version": "1"},
            }
            self.send(200, reply | {"result": result}, session)
        elif session not in peer.sessions:
            self.send(peer.lost_session_status, reply | _error("Unknown session"))
        elif request["method"] == "tools/list":
            self.send(200, reply | {"result": {"tools": peer.tools}})
        elif request["method"] == "tools/call":
            peer.calls.append(request["params"].get("arguments"))
            self.send(peer.call_status, reply | peer.answer)
        else:
            self.send(202)

    def do_GET(self):
        self.send(405)

    def do_DELETE(self):
        self.server.sessions.discard(self.headers["mcp-session-id"])
        self.send(200)

    def send(self, status, document=None, session=None):
        body = json.dumps(document).encode() if document else b""
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        if session:
            self.send_header("mcp-session-id", session)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _error(message):
    return {"error": {"code": -32000, "message": message}}
