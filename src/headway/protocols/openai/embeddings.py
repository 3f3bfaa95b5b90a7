"""/v1/embeddings."""

from base64 import b64encode
from functools import partial
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator

from headway.engine.encoders.input_processor import EncoderInputProcessor
from headway.exceptions import InvalidRequest
from headway.protocols.body import Body, Unsupported
from headway.protocols.encoder import Encoding, Outputs, check_count, refuse_truncated
from headway.protocols.parsing import Json, StringOrStrings, Whole
from headway.urgency import Urgency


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
    dimensions: Whole | None = None
    truncate: bool = True
    prompt_name: str | None = None

    def prepare(self, input_processor: EncoderInputProcessor, urgency: Urgency) -> Encoding:
        texts = [self.input] if isinstance(self.input, str) else self.input
        check_count("input", len(texts))
        if "" in texts:
            raise InvalidRequest(f"input[{texts.index('')}] must not be an empty string", "input")
        inputs = input_processor.texts(texts, prompt_name=self.prompt_name)
        if self.dimensions is not None and not 1 <= self.dimensions <= input_processor.dimensions:
            raise InvalidRequest(
                f"dimensions must be from 1 to {input_processor.dimensions}; got {self.dimensions}",
                "dimensions",
            )
        if not self.truncate:
            refuse_truncated("input", inputs, input_processor)
        return Encoding(
            inputs, urgency, partial(self._render, normalizes=input_processor.normalizes)
        )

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
