"""What a checkpoint says about its texts and its vectors is followed, or refused by name."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer

from headway.checkpoints import EncoderCheckpoint, is_encoder
from headway.exceptions import CheckpointError
from tests.tiny import update_json, write_json
from tests.tiny_encoders import MAX_LEN, POSITIONS, sentences, write_encoder, write_modules

TEXTS = ["The Tide comes IN", *sentences(1, 20, 200)]
MEAN = ("Pooling", {"pooling_mode": "mean"})
IDENTITY = "torch.nn.modules.linear.Identity"
PROMPTS = {"prompts": {"query": "query: ", "other": "what is "}, "default_prompt_name": "query"}


@pytest.fixture
def folder(tmp_path):
    return write_encoder(tmp_path / "model")


@pytest.fixture
def agrees(encode):
    def agrees(folder, **options):
        expected = SentenceTransformer(str(folder)).encode(TEXTS, **options)
        vectors = encode(folder, TEXTS, **options)
        errors = np.linalg.norm(vectors - expected, axis=1) / np.linalg.norm(expected, axis=1)
        return errors.max() < 0.02

    return agrees


@pytest.mark.parametrize(
    "pooling",
    [
        *(
            {"pooling_mode": mode}
            for mode in ["cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
        ),
        {"pooling_mode": ["mean", "cls"]},
        {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
        {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True},
    ],
    ids=str,
)
def test_pooling_comes_from_the_checkpoint(folder, agrees, pooling):
    write_modules(folder, ("Pooling", pooling))
    assert agrees(folder)


def test_dense_modules_run_in_order(folder, agrees):
    last = {"in_features": 40, "out_features": 24, "bias": False, "activation_function": IDENTITY}
    first = {"in_features": 64, "out_features": 40}
    write_modules(folder, MEAN, ("Dense", first), ("Normalize", {}), ("Dense", last))
    assert agrees(folder)


def test_a_plain_transformer_is_mean_pooled(folder, agrees):
    (folder / "modules.json").unlink()
    (folder / "sentence_bert_config.json").unlink()
    assert agrees(folder)


def test_a_model_saved_by_todays_library_loads(folder, agrees, tmp_path):
    SentenceTransformer(str(folder)).save(str(tmp_path / "saved"), create_model_card=False)
    assert EncoderCheckpoint.open(tmp_path / "saved").text.max_len == MAX_LEN
    assert agrees(tmp_path / "saved")


def test_texts_are_lowercased_if_the_checkpoint_says_so(folder, agrees):
    update_json(folder / "sentence_bert_config.json", do_lower_case=True)
    assert agrees(folder)


def test_the_default_or_a_named_prompt_goes_before_each_text(folder, agrees):
    write_json(folder / "config_sentence_transformers.json", PROMPTS)
    assert agrees(folder)
    assert agrees(folder, prompt_name="other")


def test_a_rerankers_prompt_goes_before_the_query(tmp_path, tiny_reranker, encode):
    reference = CrossEncoder(str(tiny_reranker), **PROMPTS)
    reference.save(str(tmp_path), create_model_card=False)
    pairs = [("the tide", text) for text in TEXTS]
    expected = reference.predict(pairs, activation_fn=lambda logits: logits)
    np.testing.assert_allclose(encode(tmp_path, TEXTS, query="the tide")[:, 0], expected, atol=0.03)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_the_limit_never_passes_the_models_positions(tmp_path, family):
    write_encoder(tmp_path, family=family)
    (tmp_path / "sentence_bert_config.json").unlink()
    update_json(tmp_path / "tokenizer_config.json", model_max_length=int(1e30))
    assert EncoderCheckpoint.open(tmp_path).text.max_len == POSITIONS


def test_old_names_of_tensors_are_read(folder, tiny_embedder, encode):
    def old(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    path = folder / "model.safetensors"
    save_file({old(name): tensor.copy() for name, tensor in load_file(path).items()}, path)
    np.testing.assert_array_equal(encode(folder, TEXTS), encode(tiny_embedder, TEXTS))


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("config.json", {"model_type": "mpnet"}, "mpnet"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("config.json", {"hidden_act": "relu"}, "relu"),
        ("config.json", {"num_attention_heads": 8}, "head size of 8"),
        ("config.json", {"num_hidden_layers": 2}, "more than 2 layers"),
        ("config.json", {"num_hidden_layers": 4}, "lack encoder.layer.3"),
        ("config.json", {"architectures": ["BertForTokenClassification"]}, "TokenClassification"),
        (
            "config.json",
            {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "a", "1": "b"}},
            "2 labels",
        ),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncation_side"),
        ("tokenizer.json", {"post_processor": None}, "no special tokens"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(folder, file, change, named):
    update_json(folder / file, **change)
    with pytest.raises(CheckpointError, match=named):
        EncoderCheckpoint.open(folder)


@pytest.mark.parametrize(
    ("modules", "named"),
    [
        ([MEAN, ("LayerNorm", {})], "LayerNorm"),
        ([("Normalize", {})], "Normalize"),
        ([MEAN, ("Dense", {"in_features": 32, "out_features": 8})], "shape"),
        ([MEAN, ("Dense", {"in_features": 64, "out_features": 8, "use_residual": True})], "resid"),
        ([("Pooling", {"include_prompt": False})], "include_prompt"),
    ],
)
def test_a_module_that_is_not_implemented_is_refused_by_name(folder, modules, named):
    write_json(folder / "config_sentence_transformers.json", PROMPTS)
    write_modules(folder, *modules)
    with pytest.raises(CheckpointError, match=named):
        EncoderCheckpoint.open(folder)


def test_encoders_are_told_from_decoders_without_their_weights(folder, tiny_reranker, tiny_model):
    (folder / "model.safetensors").unlink()
    assert [is_encoder(model) for model in (folder, tiny_reranker, tiny_model)] == [
        True,
        True,
        False,
    ]
    with pytest.raises(CheckpointError, match="no such folder"):
        is_encoder(folder / "absent")
