"""The bodies of /v1/embeddings and /v1/rerank."""

import asyncio
import json
from base64 import b64decode
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse

from headway.engine.encoders.async_encoder import AsyncEncoder
from headway.exceptions import InvalidRequest
from headway.protocols.encoders import EmbeddingsBody, RerankBody
from headway.protocols.parsing import parse_body
from headway.urgency import Urgency
from tests.tiny_encoders import sentences

TEXTS = sentences(3, 8, 20)
(LONG,) = sentences(200)


@pytest.fixture(scope="module")
def embedder(tiny_embedder):
    with closing(AsyncEncoder(str(tiny_embedder))) as encoder:
        yield encoder


@pytest.fixture(scope="module")
def reranker(tiny_reranker):
    with closing(AsyncEncoder(str(tiny_reranker))) as encoder:
        yield encoder


def reply(body_type, encoder, fields):
    work = parse_body(body_type, fields).prepare(encoder.input_processor, Urgency())
    outputs = asyncio.run(encoder.encode(work.inputs, work.urgency))
    return json.loads(json.dumps(work.reply(outputs, "tiny")))


def embed(encoder, **fields):
    return reply(EmbeddingsBody, encoder, {"input": TEXTS} | fields)


def rerank(encoder, **fields):
    return reply(RerankBody, encoder, {"query": "the tide", "documents": TEXTS} | fields)


def vectors(encoder, **fields):
    return [item["embedding"] for item in embed(encoder, **fields)["data"]]


def test_embeddings_have_openais_shape(embedder):
    parsed = CreateEmbeddingResponse.model_validate(embed(embedder))
    assert [(item.index, len(item.embedding)) for item in parsed.data] == [
        (0, 64),
        (1, 64),
        (2, 64),
    ]
    assert (parsed.model, parsed.usage.prompt_tokens, parsed.usage.total_tokens) == ("tiny", 37, 37)
    assert vectors(embedder, input=TEXTS[1]) == [parsed.data[1].embedding]


@pytest.mark.parametrize("dimensions", [None, 16])
def test_base64_holds_the_same_floats(embedder, dimensions):
    packed = vectors(embedder, encoding_format="base64", dimensions=dimensions)
    unpacked = [np.frombuffer(b64decode(each), "<f4").tolist() for each in packed]
    assert unpacked == vectors(embedder, dimensions=dimensions)


def test_dimensions_keeps_the_start_of_a_vector_at_unit_length(embedder):
    start = np.array(vectors(embedder))[:, :16]
    expected = start / np.linalg.norm(start, axis=1, keepdims=True)
    np.testing.assert_allclose(vectors(embedder, dimensions=16), expected, atol=1e-6)


def test_cut_inputs_are_counted(embedder, reranker):
    body = EmbeddingsBody(input=[LONG, "tide", LONG])
    assert len(body.prepare(embedder.input_processor, Urgency()).inputs.truncated) == 2
    body = RerankBody(query="tide", documents=["tide", LONG])
    assert len(body.prepare(reranker.input_processor, Urgency()).inputs.truncated) == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": []}, "input must not be empty"),
        ({"input": ""}, "empty string"),
        ({"input": ["tide", ""]}, r"input\[1\] must not be an empty"),
        ({"input": None}, "input is required"),
        ({"input": [1, 2]}, "check_embedding_ctx_length=False"),
        ({"input": [[1, 2], [3]]}, "check_embedding_ctx_length=False"),
        ({"input": 1}, "a string or a list of strings"),
        ({"input": ["tide"] * 2049}, "at most 2048"),
        ({"input": ["tide", LONG], "truncate": False}, r"input\[1\] does not fit .* 48 tokens"),
        ({"dimensions": 0}, "from 1 to 64"),
        ({"dimensions": 65}, "from 1 to 64"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"prompt_name": "query"}, "it has none"),
        ({"truncate_prompt_tokens": 8}, "not supported"),
    ],
)
def test_a_bad_embeddings_request_is_refused(embedder, fields, message):
    with pytest.raises(InvalidRequest, match=message) as refusal:
        embed(embedder, **fields)
    assert refusal.value.field == next(iter(fields))


def test_results_come_best_first_with_their_documents(reranker):
    results = rerank(reranker)["results"]
    scores = [result["relevance_score"] for result in results]
    assert 1 > scores[0] > scores[1] > scores[2] > 0
    assert [result["document"]["text"] for result in results] == [
        TEXTS[r["index"]] for r in results
    ]

    objects = [{"text": text, "title": "ignored"} for text in TEXTS]
    best = rerank(reranker, documents=objects, top_n=2, return_documents=False)["results"]
    assert best == [
        {"index": r["index"], "relevance_score": r["relevance_score"]} for r in results[:2]
    ]
    assert rerank(reranker, top_n=99)["results"] == results


def test_confident_scores_keep_their_order(reranker):
    async def encode(inputs, urgency):
        return np.array([[20], [-900], [21], [60], [50]], np.float32)

    confident = SimpleNamespace(input_processor=reranker.input_processor, encode=encode)
    results = rerank(confident, documents=["tide"] * 5)["results"]
    assert [result["index"] for result in results] == [3, 4, 2, 0, 1]
    assert 1 > results[2]["relevance_score"] > results[3]["relevance_score"]
    results = rerank(confident, documents=["tide"] * 5, raw_scores=True)["results"]
    assert [result["relevance_score"] for result in results] == [60, 50, 21, 20, -900]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"query": ""}, "query must not be an empty"),
        ({"documents": []}, "documents must not be empty"),
        ({"documents": ["tide", {"image": "x"}]}, r'documents\[1\] must be a string, .* "text"'),
        ({"documents": ["tide", LONG], "truncate": False}, r"documents\[1\] does not fit"),
        ({"top_n": -1}, "top_n"),
        ({"rank_fields": ["title"]}, "rank_fields is not supported"),
    ],
)
def test_a_bad_rerank_request_is_refused(reranker, fields, message):
    with pytest.raises(InvalidRequest, match=message):
        rerank(reranker, **fields)


def test_a_model_of_the_other_kind_is_refused(embedder, reranker):
    with pytest.raises(InvalidRequest, match="is a reranker"):
        embed(reranker)
    with pytest.raises(InvalidRequest, match="is an embedder"):
        rerank(embedder)
