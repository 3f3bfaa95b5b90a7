import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

pytestmark = pytest.mark.real_model

TEXTS = [
    "The tide comes in twice a day, pulled by the Moon.",
    "Tides are caused by the gravity of the Moon and the Sun acting on the oceans.",
    "Paris is the capital of France.",
    "  Café, naïve, 日本語 and 🙂\twith odd   spacing\n",
    "def main():\n    return [x**2 for x in range(10)]",
    "The boats in the harbour rise and fall with the water. " * 80,
]


def test_an_embedders_vectors_are_those_of_sentence_transformers(encode):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    vectors = encode(name, TEXTS)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    expected = SentenceTransformer(name).encode(TEXTS)
    assert (vectors * expected).sum(axis=1).min() >= 0.9995
    assert (encode(name, TEXTS, int8=True) * expected).sum(axis=1).min() >= 0.999


def test_a_rerankers_order_is_that_of_cross_encoder(encode):
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What causes the tides?"
    logits = encode(name, TEXTS, query=query)[:, 0]
    expected = CrossEncoder(name).predict([(query, text) for text in TEXTS])
    np.testing.assert_allclose(logits, expected, atol=0.1)
    np.testing.assert_allclose(
        encode(name, TEXTS, query=query, int8=True)[:, 0], expected, atol=0.2
    )
    assert np.argsort(-logits)[:3].tolist() == np.argsort(-expected)[:3].tolist()
