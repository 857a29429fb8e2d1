"""Small servers of our own, for what no real one does on demand."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from bisect_cli.judge.outputs import log_softmax
from bisect_hooks.decoder.checkpoint import Checkpoint
from bisect_hooks.decoder.imitation import UNROUNDED, last_logits
from bisect_hooks.text import load_tokenizer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.seen.append(self)
        with suppress(OSError):
            self.server.answer(self)

    do_POST = do_GET

    def send(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def answering(answer):
    """Gives the server, which has its `url` and the requests that it has `seen`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer, server.seen, server.url = answer, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Plain:
    """The OpenAI API and no more, on the built-in decoder. `change(logits, ids, step)` is where a fault goes."""

    def __init__(self, folder, change=None, logprobs=True, spec=None, encode=None):
        self.checkpoint, self.tokenizer = Checkpoint(folder), load_tokenizer(folder)
        self.change, self.logprobs = change or (lambda logits, ids, step: logits), logprobs
        self.spec, self.encode = spec or self.checkpoint.spec, encode or (lambda ids, chat: ids)

    def __call__(self, request):
        if request.path == "/v1/models":
            return request.send({"data": [{"id": "tiny", "owned_by": "us"}]})
        if not request.path.endswith("/completions"):
            return request.send({}, 404)
        body, chat = request.body, "messages" in request.body
        if chat:
            ids = self.tokenizer.encode_chat(body["messages"])
        else:
            ids = self.tokenizer.encode(body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"]
        ids, entries = self.encode(ids, chat), []
        usage = {"prompt_tokens": len(ids), "completion_tokens": body["max_tokens"]}
        for step in range(body["max_tokens"]):
            [[logits]] = last_logits(self.checkpoint, self.spec, UNROUNDED, [(tuple(ids), 1)])
            logprobs = log_softmax(self.change(logits, ids, step))
            best = np.argsort(-logprobs)[:20].tolist()
            top = [
                {"token": piece, "logprob": logprobs[id]}
                for id, piece in zip(best, self.tokenizer.pieces(best))
            ]
            entries.append({**top[0], "top_logprobs": top})
            ids = [*ids, best[0]]
        text = "".join(entry["token"] for entry in entries)
        choice = {"message": {"content": text}} if chat else {"text": text}
        if self.logprobs:
            choice["logprobs"] = {"content": entries} if chat else _older_form(entries)
        return request.send({"choices": [choice], "usage": usage})


def _older_form(entries):
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [
            {one["token"]: one["logprob"] for one in entry["top_logprobs"]} for entry in entries
        ],
    }
