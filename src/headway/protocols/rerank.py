"""/v1/rerank, in the shape that Cohere, Jina and vLLM share."""

import secrets
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12

from headway.engine.encoders.input_processor import EncoderInputProcessor
from headway.exceptions import InvalidRequest
from headway.protocols.body import Body, Unsupported
from headway.protocols.encoder import Encoding, Outputs, check_count, refuse_truncated
from headway.protocols.parsing import FAIL_FAST, Json, Whole, expects
from headway.urgency import Urgency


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
    top_n: Annotated[Whole, Field(ge=0)] = 0
    """0 asks for all, as in vLLM."""
    return_documents: bool = True
    raw_scores: bool = False
    truncate: bool = True

    def prepare(self, input_processor: EncoderInputProcessor, urgency: Urgency) -> Encoding:
        if not self.query:
            raise InvalidRequest("query must not be an empty string", "query")
        check_count("documents", len(self.documents))
        inputs = input_processor.pairs(self.query, self._texts())
        if not self.truncate:
            refuse_truncated("documents", inputs, input_processor)
        return Encoding(inputs, urgency, self._render)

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
