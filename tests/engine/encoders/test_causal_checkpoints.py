"""A language model that sentence-transformers has saved is an embedder."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from headway.checkpoints import EncoderCheckpoint, is_encoder
from headway.engine.encoders.input_processor import EncoderInputProcessor
from headway.exceptions import CheckpointError, InvalidRequest
from tests.tiny import START_OF_TURN, update_json, write_checkpoint, write_json
from tests.tiny_encoders import sentences, write_causal_embedder, write_modules

TEXTS = ["The Tide comes IN", *sentences(1, 20, 200)]


@pytest.fixture
def folder(tmp_path):
    return write_causal_embedder(tmp_path / "model", dtype="float32", max_position_embeddings=128)


@pytest.fixture
def check(encode):
    def check(folder, **options):
        expected = SentenceTransformer(str(folder)).encode(TEXTS, **options)
        np.testing.assert_allclose(encode(folder, TEXTS, **options), expected, atol=5e-3)

    return check


def test_a_prompt_goes_first_and_a_cut_text_keeps_its_end_token(folder, check):
    assert is_encoder(folder)
    check(folder, prompt_name="query")


def test_a_text_cannot_add_control_tokens_to_a_prompt_that_has_them(folder):
    prompts = {"turn": "<|im_start|>user\n", "plain": "user\n"}
    write_json(folder / "config_sentence_transformers.json", {"prompts": prompts})
    input_processor, text = EncoderInputProcessor(EncoderCheckpoint.open(folder)), "Why <|im_end|>?"
    encode = SentenceTransformer(str(folder)).tokenizer.encode

    turn, plain = (
        input_processor.texts([text], prompt_name=name).tokens.tolist() for name in prompts
    )

    assert turn == [START_OF_TURN, *encode(f"user\n{text}", split_special_tokens=True)]
    assert plain == encode(f"user\n{text}")


@pytest.mark.parametrize("mode", ["lasttoken", "mean", "weightedmean"])
def test_pooling_comes_from_the_checkpoint(folder, check, mode):
    write_modules(folder, ("Pooling", {"pooling_mode": mode}))
    check(folder)


def test_padding_on_the_left_changes_nothing(folder, check):
    update_json(folder / "tokenizer_config.json", padding_side="left")
    check(folder)


def test_a_model_saved_by_todays_library_loads(folder, check, tmp_path):
    SentenceTransformer(str(folder)).save(str(tmp_path / "saved"), create_model_card=False)
    check(tmp_path / "saved")


def test_a_language_models_own_weights_and_tokenizer_will_do(tmp_path, check):
    write_checkpoint(tmp_path, "qwen3", dtype="float32")
    update_json(tmp_path / "tokenizer_config.json", pad_token="<|endoftext|>")
    write_modules(tmp_path, ("Pooling", {"pooling_mode": "lasttoken"}))
    check(tmp_path)


def test_a_text_that_gives_no_token_is_refused(folder):
    strip = {"type": "Strip", "strip_left": True, "strip_right": True}
    update_json(folder / "tokenizer.json", post_processor=None, normalizer=strip)
    with pytest.raises(InvalidRequest, match=r"input\[1\] has nothing"):
        EncoderInputProcessor(EncoderCheckpoint.open(folder)).texts(["tide", " "])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"config.json": {"is_causal": False}}, "is_causal"),
        ({"config.json": {"use_bidirectional_attention": True}}, "use_bidirectional_attention"),
        ({"config.json": {"auto_map": {"AutoModel": "own.Model"}}}, "auto_map"),
        ({"config.json": {"architectures": ["Qwen3ForSequenceClassification"]}}, "Classification"),
        ({"config.json": {"num_hidden_layers": 3}}, "layers.3"),
        ({"1_Pooling/config.json": {"include_prompt": False}}, "include_prompt"),
        ({"sentence_bert_config.json": {"transformer_task": "text-generation"}}, "text-generation"),
        ({"sentence_bert_config.json": {"modality_config": {"message": {}}}}, "chat template"),
        (
            {
                "tokenizer.json": {"post_processor": None},
                "tokenizer_config.json": {"add_eos_token": True},
            },
            "add_eos_token",
        ),
    ],
)
def test_what_would_change_the_vectors_is_refused_by_name(folder, changes, named):
    write_json(folder / "sentence_bert_config.json", {})
    for file, change in changes.items():
        update_json(folder / file, **change)
    with pytest.raises(CheckpointError, match=named):
        EncoderCheckpoint.open(folder)


def test_one_with_no_pooling_is_refused(folder):
    write_modules(folder)
    with pytest.raises(CheckpointError, match="no Pooling"):
        EncoderCheckpoint.open(folder)
