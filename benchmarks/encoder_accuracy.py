"""How far 16-bit and int8 encoders are from sentence-transformers in float32, on each build.

The texts are paragraphs of the language reference that comes with Python.
"""

from itertools import product
from pydoc_data.topics import topics

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from headway.backends.cpu import CpuEncoder, _kernels
from headway.backends.encoding import Vectors
from headway.checkpoints import EncoderCheckpoint
from headway.engine.encoders.input_processor import EncoderInputProcessor, EncoderInputs
from headway.urgency import PriorityClass

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PARAGRAPHS, CANDIDATES, TOP = 300, 30, 10
QUERIES = [
    "how do I catch an exception",
    "what does the with statement do",
    "how are default arguments evaluated",
    "format a number with thousands separators",
    "what is a metaclass",
    "set a breakpoint in the debugger",
    "how does slicing work",
    "order of operator precedence",
    "delete an item from a dictionary",
    "what is a generator",
]


class Model:
    def __init__(self, name: str, variant: str, *, int8: bool) -> None:
        checkpoint = EncoderCheckpoint.open(name)
        self._input_processor = EncoderInputProcessor(checkpoint)
        self._backend = CpuEncoder(checkpoint, checkpoint.text.max_len, int8=int8, variant=variant)

    def embed(self, texts: list[str]) -> Vectors:
        return np.array([self._run(self._input_processor.texts([text])) for text in texts])

    def score(self, query: str, texts: list[str]) -> Vectors:
        return np.concatenate(
            [self._run(self._input_processor.pairs(query, [text])) for text in texts]
        )

    def _run(self, inputs: EncoderInputs) -> Vectors:
        work = self._backend.begin(inputs.tokens, inputs.segments, inputs.lengths, PriorityClass(0))
        work.advance(None)
        return work.results().ravel()


def paragraphs() -> list[str]:
    words = (part.split() for name in sorted(topics) for part in topics[name].split("\n\n"))
    texts = list(dict.fromkeys(" ".join(each) for each in words if len(each) >= 8))
    return texts[:: len(texts) // PARAGRAPHS][:PARAGRAPHS]


def kept(scores: Vectors, expected: Vectors) -> float:
    """The share of the queries' best results that are still among their best."""
    ours, theirs = (np.argsort(-each)[:, :TOP] for each in (scores, expected))
    return float(np.mean([np.isin(a, b) for a, b in zip(ours, theirs, strict=True)]))


def main() -> None:
    texts, embedder, reranker = paragraphs(), SentenceTransformer(EMBEDDER), CrossEncoder(RERANKER)
    vectors = np.asarray(embedder.encode(texts))
    similarities = np.asarray(embedder.encode(QUERIES)) @ vectors.T
    found = {
        query: [texts[index] for index in np.argsort(-row)[:CANDIDATES]]
        for query, row in zip(QUERIES, similarities, strict=True)
    }
    logits = np.array([reranker.predict([(q, text) for text in found[q]]) for q in QUERIES])

    variants = _kernels.variants()[:-1] or _kernels.variants()  # the portable build is slow
    for variant, int8 in product(variants, (False, True)):
        model = Model(EMBEDDER, variant, int8=int8)
        ours = model.embed(texts)
        cosines = (ours.astype(np.float64) * vectors).sum(axis=1)
        ranking = kept(model.embed(QUERIES) @ ours.T, similarities)
        model = Model(RERANKER, variant, int8=int8)
        scores = np.array([model.score(query, found[query]) for query in QUERIES])
        errors = np.abs(scores - logits)
        print(
            f"{variant}, {'int8' if int8 else _kernels.encoder_dtype(variant)}: "
            f"cosine {cosines.mean():.6f} (least {cosines.min():.6f}), top {TOP} {ranking:.0%}; "
            f"logits off by {errors.mean():.4f} (most {errors.max():.4f}), "
            f"top {TOP} {kept(scores, logits):.0%}"
        )


if __name__ == "__main__":
    main()
