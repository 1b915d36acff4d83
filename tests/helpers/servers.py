"""Stand-ins for vLLM and SGLang on loopback. Their replies have the forms that those servers' source gives them."""

import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from tokenizers import Tokenizer

from tests.helpers import plain, tiny


class Refusal(Exception):
    pass


class StandIn(ThreadingHTTPServer):
    """`fault(number)` may give a status to fail with, or "drop". `tamper(number, rows)` may change the scores."""

    request_queue_size = 128

    def __init__(self, kind, model, key=None, context=512):
        super().__init__(("127.0.0.1", 0), Handler)
        self.kind, self.key, self.context, self.name = kind, key, context, "big"
        self.weights, self.tokenizer = tiny.weights_of(model), Tokenizer.from_file(str(model / "tokenizer.json"))
        self.adapters, self.cache = {}, context
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault, self.tamper, self.edit = lambda number: None, lambda number, rows: rows, lambda reply: None
        self.numbers, self.asked, self.failures = itertools.count(1), [], 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, number, path, body):
        if path == "/v1/models":
            cards = [{"id": self.name, "max_model_len": self.context, "parent": None}]
            cards += [{"id": name, "max_model_len": None, "parent": self.name} for name in self.adapters]
            return {"data": [card | {"owned_by": self.kind} for card in cards]}
        if (self.kind, path) == ("vllm", "/tokenize"):
            return {"tokens": self.tokenizer.encode(body["prompt"]).ids}
        if (self.kind, path) == ("vllm", "/v1/completions"):
            return self.completions(number, body)
        if (self.kind, path) == ("sglang", "/generate"):
            return self.generate(number, body)
        raise Refusal("Not Found")

    def scores(self, number, ids, adapter):
        if len(ids) >= (self.context if self.kind == "vllm" else min(self.context, self.cache) - 6):
            raise Refusal("too long")
        self.asked.append(ids)
        weights = self.adapters.get(adapter, self.weights)
        return self.tamper(number, np.array(plain.logprobs(weights, ids[:1], ids[1:]), float))

    def completions(self, number, body):
        ids, count = body["prompt"], body["prompt_logprobs"]
        if body["model"] not in (self.name, *self.adapters) or body["max_tokens"] < 1:
            raise Refusal("bad request")
        if count > 20:
            raise Refusal(f"Requested prompt logprobs of {count}, which is greater than max allowed: 20")
        entries = [None]
        for token, row in zip(ids[1:], self.scores(number, ids, body["model"]), strict=True):
            listed = [token, *np.argsort(-row)[:count].tolist()]
            entries.append({str(each): {"logprob": max(row[each], -9999.0), "rank": 1} for each in listed})
        self.edit(entries)
        return {"choices": [{"index": 0, "text": "", "prompt_logprobs": entries}]}

    def generate(self, number, body):
        ids, start = body.get("input_ids") or self.tokenizer.encode(body["text"]).ids, body["logprob_start_len"]
        if not body["return_logprob"] or body["sampling_params"]["max_new_tokens"]:
            raise Refusal("bad request")
        rows = self.scores(number, ids, body.get("lora_path"))[start:]
        values = [None, *(row[token] for token, row in zip(ids[start + 1 :], rows, strict=True))]
        echoed = [token if token < tiny.TOKENS - 1 else 0 for token in ids[start:]]
        found = {"input_token_logprobs": [[value, token, None] for value, token in zip(values, echoed, strict=True)]}
        if count := body.get("top_logprobs_num"):
            tops = ([[row[each], each, None] for each in np.argsort(-row)[:count].tolist()] for row in rows)
            found["input_top_logprobs"] = [None, *tops]
        if asked := body.get("token_ids_logprob"):
            found["input_token_ids_logprobs"] = [None, *([[row[each], each, None] for each in asked] for row in rows)]
        self.edit(found["input_token_logprobs"])
        return {"text": "", "meta_info": found}


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True  # a connection stays open, with a thread of its own

    def do_GET(self):
        server, number = self.server, next(self.server.numbers)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            return self.send(401, {"error": "Unauthorized"})
        if fault := server.fault(number):
            server.failures += 1
            self.close_connection = True
            return None if fault == "drop" else self.send(fault, {"error": f"It failed on {self.headers}"})
        try:
            return self.send(200, server.answer(number, self.path, body))
        except Refusal as refusal:
            return self.send(400, {"error": {"message": str(refusal)}})

    do_POST = do_GET

    def send(self, status, reply):
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass
