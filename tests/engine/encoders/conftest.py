import asyncio

import pytest

from headway.engine.encoders.async_encoder import AsyncEncoder
from headway.urgency import Urgency


@pytest.fixture
def open_encoder():
    opened = []

    def open_encoder(model, **options):
        opened.append(AsyncEncoder(str(model), **options))
        return opened[-1]

    yield open_encoder
    for encoder in opened:
        encoder.close()


@pytest.fixture
def encode(open_encoder):
    """Runs a model once: on texts, or with a query on pairs."""

    def encode(model, texts, *, query=None, int8=False, **options):
        encoder = open_encoder(model, int8=int8)
        input_processor = encoder.input_processor
        inputs = (
            input_processor.pairs(query, texts)
            if query
            else input_processor.texts(texts, **options)
        )
        return asyncio.run(encoder.encode(inputs, Urgency()))

    return encode
