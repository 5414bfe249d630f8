"""The recipes' `model`. It notes when it works, so that a test need not take the log's word."""

import json
import time


def generate(body):
    for _ in range(body["max_tokens"]):
        began = time.monotonic()
        time.sleep(0.05)
        with open("steps.jsonl", "a") as steps:
            steps.write(json.dumps([body["user"], began, time.monotonic()]) + "\n")
        yield 'data: {"choices": [{"index": 0, "delta": {"content": "Hi"}}]}\n\n'
    yield "data: [DONE]\n\n"
