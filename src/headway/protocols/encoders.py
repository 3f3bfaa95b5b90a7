"""/v1/embeddings, and /v1/rerank in the format that Cohere, Jina and vLLM share."""

import secrets
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field
from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12

from headway.engine.encoders.input_processor import EncoderInputProcessor, EncoderInputs
from headway.exceptions import ContextLengthExceeded, InvalidRequest
from headway.protocols.body import Body, Unsupported
from headway.protocols.parsing import FAIL_FAST, Integer, StringOrStrings, expects
from headway.urgency import Urgency
from headway.validation.values import Json, refusal

MAX_INPUTS = 2048
"""The most texts in one request. It is OpenAI's limit, so clients already split at it."""

Outputs = NDArray[np.float32]
"""A row for each input: an embedder's vector, or a reranker's logit."""


@dataclass(frozen=True)
class EncoderWork:
    """A checked request's inputs for an embedder or a reranker, and how to render its reply."""

    inputs: EncoderInputs
    urgency: Urgency
    render: Callable[[Outputs], Json]
    """Gives the fields that are particular to the route."""

    def reply(self, outputs: Outputs, model: str) -> Json:
        tokens = len(self.inputs.tokens)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return self.render(outputs) | {"model": model, "usage": usage}


def _refuse_token_ids(value: object) -> object:
    """Clients make ids with OpenAI's tokenizer, and here they would stand for other words."""
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(value, list) and type(first) is int:
        raise InvalidRequest(
            "input must be text, not token ids, which differ from one model to the next; with "
            "LangChain, use OpenAIEmbeddings(check_embedding_ctx_length=False)",
            "input",
        )
    return value


class EmbeddingsBody(Body):
    """Turns texts into vectors."""

    unsupported: ClassVar[Unsupported] = {
        "add_special_tokens": (True,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "messages": (),
        "normalize": (),
        "truncate_prompt_tokens": (-1,),
        "truncation_side": ("right",),
        "use_activation": (),
    }

    input: Annotated[StringOrStrings, BeforeValidator(_refuse_token_ids)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = None
    truncate: bool = True
    prompt_name: str | None = None

    def prepare(self, input_processor: EncoderInputProcessor, urgency: Urgency) -> EncoderWork:
        texts = [self.input] if isinstance(self.input, str) else self.input
        _check_count("input", len(texts))
        if "" in texts:
            raise InvalidRequest(f"input[{texts.index('')}] must not be an empty string", "input")
        inputs = input_processor.texts(texts, prompt_name=self.prompt_name)
        if self.dimensions is not None and not 1 <= self.dimensions <= input_processor.dimensions:
            rule = f"be from 1 to {input_processor.dimensions}"
            raise refusal("dimensions", rule, self.dimensions)
        if inputs.truncated and not self.truncate:
            raise _too_long("input", inputs, input_processor.max_model_len)
        render = partial(self._render, normalizes=input_processor.normalizes)
        return EncoderWork(inputs, urgency, render)

    def _render(self, vectors: Outputs, *, normalizes: bool) -> Json:
        if self.dimensions is not None and self.dimensions < vectors.shape[1]:
            vectors = vectors[:, : self.dimensions]
            if normalizes:
                vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        if self.encoding_format == "base64":
            embeddings = [b64encode(row.tobytes()).decode() for row in vectors.astype("<f4")]
        else:
            embeddings = vectors.tolist()
        data = [
            {"object": "embedding", "index": index, "embedding": embedding}
            for index, embedding in enumerate(embeddings)
        ]
        return {"object": "list", "data": data}


class Document(TypedDict):
    text: str


class RerankBody(Body):
    """Orders documents by how well each answers a query."""

    unsupported: ClassVar[Unsupported] = {
        "max_chunks_per_doc": (1,),
        "max_tokens_per_doc": (0,),
        "rank_fields": (["text"],),
        "truncate_prompt_tokens": (-1,),
        "truncation_side": ("right",),
        "use_activation": (True,),
    }

    query: str
    documents: Annotated[
        list[Annotated[str | Document, expects('a string, or an object with a string as "text"')]],
        FAIL_FAST,
    ]
    top_n: Annotated[Integer, Field(ge=0)] = 0
    """0 asks for all, as in vLLM."""
    return_documents: bool = True
    raw_scores: bool = False
    truncate: bool = True

    def prepare(self, input_processor: EncoderInputProcessor, urgency: Urgency) -> EncoderWork:
        if not self.query:
            raise InvalidRequest("query must not be an empty string", "query")
        _check_count("documents", len(self.documents))
        inputs = input_processor.pairs(self.query, self._texts())
        if inputs.truncated and not self.truncate:
            raise _too_long("documents", inputs, input_processor.max_model_len)
        return EncoderWork(inputs, urgency, self._render)

    def _texts(self) -> list[str]:
        return [each if isinstance(each, str) else each["text"] for each in self.documents]

    def _render(self, outputs: Outputs) -> Json:
        # In float32 a sigmoid is 1 from a logit of 17 up, and the best documents would tie.
        logits = outputs[:, 0].astype(np.float64)
        scores = (logits if self.raw_scores else np.exp(-np.logaddexp(0, -logits))).tolist()
        order = np.argsort(-logits, kind="stable")[: self.top_n or None].tolist()
        results: list[Json] = [{"index": i, "relevance_score": scores[i]} for i in order]
        if self.return_documents:
            texts = self._texts()
            for result in results:
                result["document"] = {"text": texts[result["index"]]}
        return {"id": f"rerank-{secrets.token_hex(12)}", "results": results}


def _check_count(field: str, count: int) -> None:
    if not count:
        raise InvalidRequest(f"{field} must not be empty", field)
    if count > MAX_INPUTS:
        raise InvalidRequest(
            f"{field} must hold at most {MAX_INPUTS} texts; got {count}; split the request", field
        )


def _too_long(field: str, inputs: EncoderInputs, max_model_len: int) -> InvalidRequest:
    return ContextLengthExceeded(
        f"{field}[{inputs.truncated[0]}] does not fit in this model's {max_model_len} tokens, and "
        "truncate is false; shorten it, or leave truncate out",
        field,
    )
