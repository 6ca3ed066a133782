"""An OpenAI-compatible server on loopback. A test sets its responses: a status, a body and optional headers.

`server.check` answers the start-up probes, and `server.reply` all other requests.
"""

import base64
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from eval.engine.openai_client import PROBE_QUESTION


def build_completion(content, finish_reason="stop", **message_fields):
    return 200, {
        "choices": [{"index": 0, "finish_reason": finish_reason, "message": {"content": content, **message_fields}}]
    }


def with_usage(response, **usage):
    status, body = response
    return status, body | {"usage": usage}


def build_error_response(status, message="no"):
    return status, {"error": {"message": message}}


class MockHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_probe = PROBE_QUESTION in json.dumps(request["messages"])
        self.server.requests += [] if is_probe else [request]
        self.server.headers.append(dict(self.headers))
        status, body, *headers = (self.server.check if is_probe else self.server.reply)(request)
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(content),
                **(headers[0] if headers else {"retry-after-ms": 1}),
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)


@contextmanager
def serve_mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as mock:
        mock.requests, mock.headers, mock.url = [], [], f"http://127.0.0.1:{mock.server_port}/v1"
        mock.check = mock.reply = lambda request: build_completion("{5}")
        threading.Thread(target=mock.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        yield mock
        mock.shutdown()


def reply_in_sequence(*responses):
    pending_responses = list(responses)
    return lambda request: pending_responses.pop(0) if pending_responses else build_completion("{5}")


def get_request_image(request):
    return base64.b64decode(request["messages"][0]["content"][0]["image_url"]["url"].partition(",")[2])


def get_request_question(request):
    return request["messages"][0]["content"][1]["text"]
