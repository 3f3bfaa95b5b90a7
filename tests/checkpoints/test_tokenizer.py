import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from headway.checkpoints import Checkpoint
from tests.tiny import BOS, END_OF_TURN, NUM_TOKENS, update_json, write_checkpoint

# SentencePiece cannot tell its own mark from a space.
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="▁"))


@pytest.fixture(scope="module", params=["bytelevel", "sentencepiece"])
def model(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), tokenizer=request.param)


@pytest.fixture(scope="module")
def tokenizer(model):
    return Checkpoint.open(model).tokenizer


@pytest.fixture(scope="module")
def library(model):
    return tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))


@given(text=TEXTS, skip=st.booleans())
def test_decoding_agrees_with_the_library(tokenizer, library, text, skip):
    ids = [*tokenizer.encode(text, add_special_tokens=True), END_OF_TURN]
    kept = [i for i in ids if not (skip and i in tokenizer.special_tokens)]
    assert tokenizer.decode(kept) == library.decode(ids, skip)


@given(text=TEXTS)
def test_token_bytes_are_exact_even_for_parts_of_characters(tokenizer, text):
    ids = tokenizer.encode(f" {text}🌊", add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, ids)) == f" {text}🌊".encode()
    assert tokenizer.token_bytes(ids[-1]) == b"\x8a"


def test_every_token_of_a_real_vocabulary_decodes_as_in_the_library(real_model):
    from transformers import AutoTokenizer

    tokenizer = Checkpoint.open(real_model).tokenizer
    library = AutoTokenizer.from_pretrained(real_model).backend_tokenizer

    singles = [[token] for token in range(tokenizer.num_tokens)]
    assert list(map(tokenizer.decode, singles)) == library.decode_batch(singles, False)


@pytest.mark.parametrize("token", [-1, NUM_TOKENS, 2**70])
def test_an_unknown_id_has_no_bytes(tokenizer, token):
    assert tokenizer.token_bytes(token) == b""


def test_ids_that_the_tokenizer_lacks_are_listed(folder):
    model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    model["vocab"]["far"] = NUM_TOKENS + 2
    update_json(folder / "tokenizer.json", model=model)

    tokenizer = Checkpoint.open(folder).tokenizer

    assert tokenizer.num_tokens == NUM_TOKENS + 3
    assert tokenizer.unused_tokens == (NUM_TOKENS, NUM_TOKENS + 1)
    assert tokenizer.token_bytes(NUM_TOKENS) == b""


def test_added_tokens_are_spelt_as_written_and_count_only_if_the_model_has_them(tmp_path):
    folder = write_checkpoint(tmp_path, vocab_size=NUM_TOKENS + 1)
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    library.add_tokens(["<résumé>", "<image>"])
    library.save(str(folder / "tokenizer.json"))

    tokenizer = Checkpoint.open(folder).tokenizer

    assert tokenizer.num_tokens == NUM_TOKENS + 1
    assert tokenizer.special_tokens & {BOS, NUM_TOKENS} == {BOS}
    assert tokenizer.decode([NUM_TOKENS]) == "<résumé>"


def test_truncation_and_padding_in_the_file_are_ignored(folder):
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = library.encode("The tide comes in twice a day").ids
    library.enable_truncation(2)
    library.enable_padding(length=100)
    library.save(str(folder / "tokenizer.json"))

    tokenizer = Checkpoint.open(folder).tokenizer

    assert tokenizer.encode("The tide comes in twice a day", add_special_tokens=True) == expected


@pytest.mark.parametrize(("scheme", "text"), [("first", "The tide"), ("never", " The tide")])
def test_a_metaspace_decoder_says_whether_the_first_space_is_text(tmp_path, scheme, text):
    folder = write_checkpoint(tmp_path, tokenizer="sentencepiece")
    decoder = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}
    update_json(folder / "tokenizer.json", decoder=decoder)

    tokenizer = Checkpoint.open(folder).tokenizer

    assert tokenizer.decode(tokenizer.encode("The tide", add_special_tokens=False)) == text


def test_an_unknown_decoder_is_refused(folder, refusal):
    decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    update_json(folder / "tokenizer.json", decoder=decoder)
    assert "WordPiece" in refusal(folder)


def test_another_models_tokenizer_is_refused(tmp_path, refusal):
    assert "400 tokens and the model only 64" in refusal(write_checkpoint(tmp_path, vocab_size=64))
