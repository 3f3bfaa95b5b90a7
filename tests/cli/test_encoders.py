"""`--quantize` reaches encoders, through the command and so through `serve.model`."""

import asyncio
from contextlib import closing

import numpy as np
import pytest

from headway.engine.encoders.async_encoder import AsyncEncoder
from headway.urgency import Urgency
from tests.server.process import serving_all

TEXTS = ["the tide comes in", "boats"]


@pytest.fixture(scope="module")
def server(tiny_causal_embedder, tiny_reranker):
    with serving_all(tiny_causal_embedder, tiny_reranker, "--quantize=int8") as server:
        yield server


def in_int8(folder, prepare):
    with closing(AsyncEncoder(folder, int8=True)) as encoder:
        return asyncio.run(encoder.encode(prepare(encoder.input_processor), Urgency()))


def test_a_causal_embedder_is_served_with_its_prompt_and_dimensions(server, tiny_causal_embedder):
    reply = server.openai.embeddings.create(
        model=str(tiny_causal_embedder),
        input=TEXTS,
        dimensions=24,
        extra_body={"prompt_name": "query"},
    )
    cut = in_int8(tiny_causal_embedder, lambda f: f.texts(TEXTS, prompt_name="query"))[:, :24]
    expected = cut / np.linalg.norm(cut, axis=1, keepdims=True)
    np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-6)


def test_a_reranker_is_quantised_and_the_start_says_so(server, tiny_reranker):
    body = {"query": "tide", "documents": TEXTS, "raw_scores": True}
    results = server.http.post("/v1/rerank", json=body).json()["results"]
    logits = in_int8(tiny_reranker, lambda input_processor: input_processor.pairs("tide", TEXTS))[
        :, 0
    ]
    assert {each["index"]: each["relevance_score"] for each in results} == dict(enumerate(logits))
    assert server.ready_message.count(", int8, ") == 2
