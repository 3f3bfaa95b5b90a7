"""Batches through the official client."""

import json
import time

from openai.types import Batch

COMPLETIONS = "/v1/completions"
ENDLESS = {"max_tokens": 200, "n": 8, "ignore_eos": True}


def request(id, url=COMPLETIONS, **body):
    body = {"prompt": f"Line {id}", "max_tokens": 3, "temperature": 0, **body}
    return {"custom_id": str(id), "method": "POST", "url": url, "body": body}


def as_file(requests):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in requests).encode()


def submit(server, content, endpoint=COMPLETIONS, **fields):
    content = content if isinstance(content, bytes) else as_file(content)
    file = server.openai.files.create(file=("in.jsonl", content), purpose="batch")
    fields = {"completion_window": "24h", **fields}
    return server.openai.batches.create(input_file_id=file.id, endpoint=endpoint, **fields)


def done(batch):
    return batch.request_counts.completed + batch.request_counts.failed


def has_ended(batch):
    return batch.status in ("completed", "failed", "expired", "cancelled")


def wait(server, batch, condition=has_ended):
    while True:
        batch = Batch.model_validate(server.http.get(f"/v1/batches/{batch.id}").json(), strict=True)
        if condition(batch):
            return batch
        assert not has_ended(batch), batch
        time.sleep(0.02)


def lines(server, file_id):
    text = server.openai.files.content(file_id).text if file_id else ""
    return [json.loads(line) for line in text.splitlines()]


def outcome(server, batch):
    """The batch at its end, its output and its errors."""
    batch = wait(server, batch)
    return batch, lines(server, batch.output_file_id), lines(server, batch.error_file_id)


def ids(results):
    return [each["custom_id"] for each in results]


def text(result):
    return result["response"]["body"]["choices"][0]["text"]
