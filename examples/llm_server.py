"""A stand-in for OpenAI's chat completions on loopback, for trying llm_batch.py. It answers a prompt in capitals.

It takes only the key `made-up`, and throttles every tenth request. It refuses a prompt with the word `forbidden`, and
its main model fails on one with the word `hard`.
"""

import contextlib
import itertools
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ModelServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url, self._numbers = f"http://127.0.0.1:{self.server_port}/v1", itertools.count(1)

    def answer(self, key, model, prompt):
        """A status, and the error's code or the model's text."""
        if key != "made-up":
            return 401, "invalid_api_key"
        if next(self._numbers) % 10 == 0:
            return 429, "rate_limit_exceeded"
        if "forbidden" in prompt:
            return 400, "invalid_prompt"
        if "hard" in prompt and model == "main-model":
            return 500, "server_error"
        return 200, prompt.upper()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key, prompt = self.headers["Authorization"].removeprefix("Bearer "), request["messages"][0]["content"]
        status, text = self.server.answer(key, request["model"], prompt)
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        reply = {"model": request["model"], "choices": [choice], "usage": {"total_tokens": len(prompt) // 2}}
        body = json.dumps(reply if status == 200 else {"error": {"code": text, "message": text}}).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response_only(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            if status == 429:
                self.send_header("retry-after-ms", "50")
            self.end_headers()
            self.wfile.write(body)


if __name__ == "__main__":
    with ModelServer(8765) as server:
        print(f"export OPENAI_BASE_URL={server.url} OPENAI_API_KEY=made-up", flush=True)
        server.serve_forever()
