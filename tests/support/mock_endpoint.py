"""A System One server on loopback, whose responses a test controls."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def build_response(body, model="first", probability=0.75, **answer_fields):
    """Return the status, headers and JSON that answer the Nouls and Choices of request `body`."""

    def build_answer(question):
        if question["type"] == "noul":
            return {"type": "noul", "noul": probability}
        first, second = question["criteria"]
        probabilities = {first: probability, second: 1 - probability}
        return {"type": "choice", "choice": first, "confidence": 0, "probabilities": probabilities}

    answers = {name: build_answer(q) | answer_fields for name, q in body["questions"].items()}
    return 200, {}, {"model": model, "usage": {}, "answers": answers}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serve_endpoint(respond):
    """Yield the URL of a server that answers with `respond(body)`, unless it is compressed."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            content = self.rfile.read(int(self.headers["content-length"]))
            status, headers, data = (
                (415, {}, {})
                if "content-encoding" in self.headers
                else respond(json.loads(content))
            )
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(json.dumps(data).encode())

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
