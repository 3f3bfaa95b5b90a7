"""Whatever the files beside tokenizer.json say, a text gets the ids that transformers gives it."""

import json
import pickle

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from headway.checkpoints import EncoderCheckpoint, ModelMetadata
from headway.checkpoints.transformers import TransformersCheckpoint
from headway.engine.encoders.input_processor import EncoderInputProcessor
from headway.exceptions import CheckpointError
from tests.published import all_cases
from tests.tiny import END_OF_TURN, NUM_TOKENS, update_json, write_checkpoint, write_json
from tests.tiny_encoders import write_encoder

TEXTS = [
    "The Tide   7 I'M 1234./\nx Cafe\u0301 naïve किताब 日本語 🌊",
    " <s>Hello <|im_end|>  the<|endoftext|>harbour</s> <unk><pad> <mask>",
    "a <new> b<other> [SEP] <NEW> ，ａ",  # noqa: RUF001
]
NEW, OTHER = str(NUM_TOKENS), str(NUM_TOKENS + 1)
END = {"content": "<|im_end|>", "special": True, "normalized": False}
LISTED = {NEW: {"content": "<new>", "rstrip": True}, OTHER: {"content": "<other>", "special": True}}
CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"


def reference(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


def change(folder, files):
    for name, fields in files.items():
        before = json.loads(path.read_bytes()) if (path := folder / name).exists() else {}
        write_json(path, before | fields)
    return folder


def assert_same_ids(tokenizer, expected):
    for special in (True, False):
        ids = [tokenizer.encode(text, add_special_tokens=special) for text in TEXTS]
        assert ids == expected(TEXTS, add_special_tokens=special)["input_ids"]


SIDE_FILES = {
    "listed": {CONFIG: {"added_tokens_decoder": LISTED}},
    "options": {CONFIG: {"added_tokens_decoder": {"2": END | {"lstrip": True, "rstrip": True}}}},
    "named": {CONFIG: {"pad_token": "<other>", "unk_token": "<new>", "image_token": "<pad>"}},
    "object": {CONFIG: {"pad_token": {"__type": "AddedToken", "content": "<new>", "lstrip": True}}},
    "null": {CONFIG: {"unk_token": None, "pad_token": "<new>"}},
    "additional": {CONFIG: {"additional_special_tokens": ["<other>", "<new>"]}},
    "extra": {CONFIG: {"extra_special_tokens": ["<new>"], "additional_special_tokens": ["<pad>"]}},
    "extra by name": {
        CONFIG: {
            "extra_special_tokens": {"boi_token": "<new>"},
            "additional_special_tokens": ["<other>"],
        }
    },
    "map": {MAP: {"bos_token": "<new>", "additional_special_tokens": ["<other>"]}},
    "added": {ADDED: {"<other>": NUM_TOKENS + 1, "<new>": NUM_TOKENS}},
    "superseded": {
        CONFIG: {"added_tokens_decoder": {"2": END}},
        MAP: {"pad_token": "<new>"},
        ADDED: {"<other>": NUM_TOKENS},
    },
    "split": {CONFIG: {"split_special_tokens": True, "added_tokens_decoder": LISTED}},
    "ends": {CONFIG: {"add_bos_token": False, "add_eos_token": True, "do_lower_case": True}},
    "space": {CONFIG: {"add_prefix_space": True, "legacy": True}},
    "no space": {CONFIG: {"add_prefix_space": False}},
}


@pytest.mark.parametrize(
    ("family", "kind", "stated"),
    [
        ("llama", "bytelevel", "PreTrainedTokenizerFast"),
        ("llama", "bytelevel", "GPT2Tokenizer"),
        ("llama", "bytelevel", "GPTNeoXTokenizerFast"),
        ("llama", "sentencepiece", "LlamaTokenizer"),
        ("mistral", "sentencepiece", "LlamaTokenizer"),
        ("smollm3", "bytelevel", None),
        ("qwen2", "bytelevel", "PreTrainedTokenizerFast"),
        ("qwen3", "bytelevel", "PreTrainedTokenizerFast"),
        ("qwen3", "bytelevel", None),
        ("qwen3", "bytelevel", "Qwen3_5Tokenizer"),
        ("gemma3_text", "sentencepiece", None),
        ("granite", "bytelevel", "GPT2Tokenizer"),
    ],
)
def test_a_language_model(tmp_path, subtests, family, kind, stated):
    folder = write_checkpoint(tmp_path, family, tokenizer=kind, num_hidden_layers=2)
    config = json.loads((folder / CONFIG).read_bytes()) | {"tokenizer_class": stated}
    for name, files in SIDE_FILES.items():
        write_json(folder / CONFIG, config)
        for older in (MAP, ADDED):
            (folder / older).unlink(missing_ok=True)
        with subtests.test(name):
            tokenizer, expected = (
                ModelMetadata.open(change(folder, files)).tokenizer,
                reference(folder),
            )
            assert_same_ids(tokenizer, expected)
            assert_same_ids(pickle.loads(pickle.dumps(tokenizer)), expected)
            special = {i for i, token in expected.added_tokens_decoder.items() if token.special}
            assert tokenizer.special_tokens == special


@pytest.mark.parametrize("stated", [None, "GPT2Tokenizer"])
@pytest.mark.parametrize("case", {x.config["model_type"]: x for x in all_cases()}.values(), ids=str)
def test_a_published_family(tmp_path, case, stated):
    """Each `model_type` has its own class, and its own rule for a class that a file names."""
    is_gemma = case.config["model_type"].startswith("gemma") and stated is None
    case.write(tmp_path, tokenizer="sentencepiece" if is_gemma else "bytelevel")
    update_json(tmp_path / CONFIG, tokenizer_class=stated)
    assert_same_ids(ModelMetadata.open(tmp_path).tokenizer, reference(tmp_path))


def test_a_class_takes_the_place_of_the_files_own_steps(tmp_path):
    folder = write_checkpoint(tmp_path, tokenizer="sentencepiece")
    file = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    file.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    file.pre_tokenizer = None
    file.save(str(folder / "tokenizer.json"))
    for name in ("LlamaTokenizer", "CodeLlamaTokenizer"):
        update_json(folder / CONFIG, tokenizer_class=name)
        assert_same_ids(ModelMetadata.open(folder).tokenizer, reference(folder))


@pytest.mark.parametrize("stated", ["GPT2Tokenizer", "CohereTokenizer", "PreTrainedTokenizerFast"])
def test_the_transformers_path(folder, stated):
    fields = {"tokenizer_class": stated, "added_tokens_decoder": LISTED, "add_prefix_space": True}
    model = TransformersCheckpoint.open(change(folder, {CONFIG: fields}), trust_remote_code=False)
    assert_same_ids(model.tokenizer, reference(folder))


def test_mistrals_pattern_is_fixed_if_the_file_asks(tmp_path):
    folder = write_checkpoint(tmp_path, "mistral")
    model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    model["vocab"] |= {f"word{i}": i for i in range(NUM_TOKENS, 100_100)}
    words = [
        pre_tokenizers.Split(" ", "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    steps = json.loads(pre_tokenizers.Sequence(words).__getstate__())
    changes = {"config.json": {"vocab_size": 100_100}, CONFIG: {"fix_mistral_regex": True}}
    change(folder, changes | {"tokenizer.json": {"model": model, "pre_tokenizer": steps}})
    assert_same_ids(ModelMetadata.open(folder).tokenizer, reference(folder))


def test_a_class_that_would_garble_the_vocabulary_is_passed_over(folder):
    expected = reference(folder)(TEXTS[0])["input_ids"]
    update_json(folder / CONFIG, tokenizer_class="LlamaTokenizerFast")
    for model in (
        ModelMetadata.open(folder),
        TransformersCheckpoint.open(folder, trust_remote_code=False),
    ):
        assert model.tokenizer.encode(TEXTS[0], add_special_tokens=True) == expected


def test_a_token_that_the_model_has_no_row_for_stays_text(tmp_path):
    folder = write_checkpoint(tmp_path, vocab_size=NUM_TOKENS + 1)
    text = ModelMetadata.open(folder).tokenizer.encode("<other>", add_special_tokens=False)
    tokenizer = ModelMetadata.open(change(folder, SIDE_FILES["listed"])).tokenizer
    assert tokenizer.encode("<new><other>", add_special_tokens=False) == [NUM_TOKENS, *text]


def test_the_end_token_of_either_file_ends_a_reply(folder):
    (folder / "generation_config.json").unlink()
    change(folder, {"config.json": {"eos_token_id": None}, MAP: {"eos_token": "<new>"}})
    assert ModelMetadata.open(folder).generation.eos_token_ids == {END_OF_TURN, NUM_TOKENS}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({CONFIG: {"added_tokens_decoder": {"x": END}}}, f"added_tokens_decoder in {CONFIG}"),
        ({CONFIG: {"pad_token": {"lstrip": True}}}, f"{CONFIG} lacks content"),
        ({MAP: {"additional_special_tokens": 5}}, f"additional_special_tokens in {MAP}"),
        ({ADDED: {"<new>": "x"}}, ADDED),
    ],
)
def test_a_field_of_the_wrong_type_is_named(folder, refusal, files, cause):
    assert cause in refusal(change(folder, files))


def assert_same_inputs(model):
    input_processor, expected = (
        EncoderInputProcessor(EncoderCheckpoint.open(model)),
        reference(model),
    )
    cut = {"truncation": True, "max_length": input_processor.max_model_len}
    for text in TEXTS:
        if input_processor.kind == "reranker":
            inputs, wanted = input_processor.pairs("Why", [text]), expected("Why", text, **cut)
        else:
            inputs, wanted = input_processor.texts([text]), expected(text, **cut)
        assert inputs.tokens.tolist() == wanted["input_ids"]
        segments = wanted.get("token_type_ids", [0] * len(inputs.tokens))
        assert inputs.segments.tolist() == segments


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"do_lower_case": False},
        {"do_lower_case": False, "strip_accents": True},
        {"do_lower_case": True, "strip_accents": False, "tokenize_chinese_chars": False},
        {"cls_token": "[SEP]", "sep_token": "[CLS]", "unk_token": "[PAD]"},
        {"split_special_tokens": True},
        {"added_tokens_decoder": {"9": {"content": "a", "lstrip": True}}},
        {"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": True},
    ],
    ids=str,
)
def test_a_bert(tmp_path, fields):
    folder = write_encoder(tmp_path, kind="reranker")
    write_json(folder / CONFIG, fields)
    assert_same_inputs(folder)


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta"])
@pytest.mark.parametrize("space", [True, False])
def test_a_roberta(tmp_path, family, space):
    folder = write_encoder(tmp_path, family=family, kind="reranker")
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *"Thedia"]
    if family == "roberta":
        model = models.BPE({piece: i for i, piece in enumerate([*pieces, "Ġ"])}, [])
    else:
        model = models.Unigram([(piece, -1.0) for piece in [*pieces, "▁"]], 3)
    file = tokenizers.Tokenizer(model)
    file.normalizer, file.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    file.save(str(folder / "tokenizer.json"))
    write_json(folder / CONFIG, {"add_prefix_space": space})
    assert_same_inputs(folder)


def test_an_encoder_that_cuts_the_start_of_a_text_is_refused(tmp_path):
    folder = write_encoder(tmp_path)
    file = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    file.enable_truncation(16, direction="left")
    file.save(str(folder / "tokenizer.json"))
    with pytest.raises(CheckpointError, match="truncation='left'"):
        EncoderCheckpoint.open(folder)


def test_a_real_language_model(real_model):
    assert_same_ids(ModelMetadata.open(real_model).tokenizer, reference(real_model))
