import pickle
from itertools import product

import numpy as np
import pytest
from tokenizers import Tokenizer

from headway.checkpoints import EncoderCheckpoint
from headway.checkpoints.encoder.tokenizer import EncoderTokenizer
from headway.engine.encoders.input_processor import EncoderInputProcessor
from headway.exceptions import InvalidRequest
from tests.tiny_encoders import MAX_LEN, sentences


def processor_of(folder, max_model_len=None):
    return EncoderInputProcessor(EncoderCheckpoint.open(folder), max_model_len)


def library_tokenizer(folder, max_len):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(max_len, strategy="longest_first")
    return tokenizer


@pytest.mark.parametrize("max_len", [15, 16])
def test_pairs_are_cut_as_transformers_cuts_them(tiny_reranker, max_len):
    input_processor, library = (
        processor_of(tiny_reranker, max_len),
        library_tokenizer(tiny_reranker, max_len),
    )
    for sizes in product([1, 5, 6, 7, 8, 11, 12], repeat=2):
        query, document = sentences(*sizes)
        inputs, expected = input_processor.pairs(query, [document]), library.encode(query, document)
        assert inputs.tokens.tolist() == expected.ids
        assert inputs.segments.tolist() == expected.type_ids
        assert bool(inputs.truncated) == (sum(sizes) + 3 > max_len)


@pytest.mark.parametrize(
    "text",
    ["the tide " * 2000, "a" + " " * 5000 + "tide " * 50, "the " * 40 + " " * 1200 + "x" * 300],
    ids=["dense", "sparse", "read up to the middle of a word"],
)
def test_a_long_text_gets_the_tokens_that_reading_all_of_it_would_give(tiny_embedder, text):
    expected = library_tokenizer(tiny_embedder, MAX_LEN).encode(text).ids
    assert processor_of(tiny_embedder).texts([text]).tokens.tolist() == expected


@pytest.mark.parametrize("unit", ["tide ", " ", "x"])
def test_only_the_start_of_a_huge_text_is_tokenised(tiny_embedder, monkeypatch, unit):
    read, encode = [], EncoderTokenizer.encode
    monkeypatch.setattr(
        EncoderTokenizer, "encode", lambda self, text: read.append(len(text)) or encode(self, text)
    )
    assert processor_of(tiny_embedder).texts([unit * 10**7]).truncated == (0,)
    assert sum(read) < 50_000


def test_only_texts_past_the_limit_count_as_cut(tiny_embedder):
    inputs = processor_of(tiny_embedder).texts(sentences(MAX_LEN - 2, MAX_LEN - 1, 1))
    assert inputs.lengths.tolist() == [MAX_LEN, MAX_LEN, 3]
    assert inputs.truncated == (1,)


def test_max_model_len_only_lowers_the_limit(tiny_embedder):
    assert processor_of(tiny_embedder, 10).max_model_len == 10
    assert processor_of(tiny_embedder, 4096).max_model_len == MAX_LEN
    with pytest.raises(InvalidRequest, match="at least 4"):
        processor_of(tiny_embedder, 2)


def test_an_input_processor_and_its_inputs_survive_pickling(tiny_reranker):
    input_processor = processor_of(tiny_reranker)
    copied = pickle.loads(pickle.dumps(input_processor)).pairs("the tide", sentences(3, 200))
    copied, inputs = (
        pickle.loads(pickle.dumps(copied)),
        input_processor.pairs("the tide", sentences(3, 200)),
    )
    np.testing.assert_array_equal(copied.tokens, inputs.tokens)
    assert copied.truncated == inputs.truncated == (1,)
