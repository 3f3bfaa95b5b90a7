"""The tokenizer that is built from a file, against the one that the file was made from."""

import json
from pathlib import Path

import pytest
from gguf import TokenType
from huggingface_hub import hf_hub_download
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from headway.checkpoints import ModelMetadata
from headway.checkpoints.gguf.vocabulary import Vocabulary, read_vocabulary
from headway.checkpoints.tokenizer_classes import PRE_TOKENIZERS
from headway.llm import LLM, SamplingParams, StructuredOutputsParams
from tests.tiny import BOS, END_OF_TEXT, END_OF_TURN, SPECIAL_TOKENS, write_checkpoint, write_json
from tests.tiny_gguf import convert

PIECES = [*SPECIAL_TOKENS, " ", "  ", "\n", "the", " harbour", "日本語", "'s", "1234", "[PAD401]"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=8).map("".join)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module", params=["bytelevel", "sentencepiece"])
def pair(request, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), tokenizer=request.param)
    file = convert(folder).stored_as("BF16").write(folder / "model.gguf")
    return ModelMetadata.open(folder), ModelMetadata.open(file)


@given(TEXTS, st.booleans())
@example("<s>Hello  world<|im_end|> 🌊", True)
def test_text_gets_the_same_tokens(pair, text, special):
    original, read = (each.tokenizer.encode(text, add_special_tokens=special) for each in pair)
    assert read == original


def test_tokens_have_the_same_bytes_and_roles_and_the_template_is_the_same(pair):
    def describe(metadata):
        tokenizer, template = metadata.tokenizer, metadata.chat_template
        prompt = template.render(HELLO, add_generation_prompt=True, variables={})
        roles = tokenizer.special_tokens, metadata.generation.eos_token_ids
        return tokenizer.all_token_bytes(), tokenizer.strips_leading_space, roles, prompt

    assert describe(pair[1]) == describe(pair[0])


def test_a_grammar_gets_the_same_reply(pair):
    shape = StructuredOutputsParams(regex=r"(日本| the harbour|\d){6}")
    params = SamplingParams(n=4, seed=1, structured_outputs=shape)
    original, read = (LLM(each.name).chat(HELLO, params)[0].outputs for each in pair)
    assert [output.text for output in read] == [output.text for output in original]


@pytest.mark.real_model
def test_a_real_vocabulary_gets_the_same_tokens(real_model):
    file = Path(hf_hub_download(real_model, "tokenizer.json", local_files_only=True))
    model = json.loads(file.read_bytes())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [TokenType.CONTROL if i < 17 else TokenType.NORMAL for i in range(len(tokens))]
    built = Vocabulary(
        model="gpt2", pre="smollm", tokens=tokens, token_type=types, merges=model["merges"]
    ).tokenizer()
    text = "<|im_start|>It's 12,345.6 m²;\r\n\n    def  f(x):\t# Ünï 日本語 🌊   7 "
    assert built.encode(text).ids == Tokenizer.from_file(str(file)).encode(text).ids


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|M|ĠtheEnd|Ġ1234|./|Ċ|x"),
        ("smollm", "I|'|M|ĠtheEnd|Ġ|1|2|3|4|./|Ċ|x"),
        ("llama-bpe", "I|'M|ĠtheEnd|Ġ|123|4|./Ċ|x"),
        ("smaug-bpe", "I|'M|ĠtheEnd|Ġ|123|4|./Ċ|x"),
        ("qwen2", "I|'M|ĠtheEnd|Ġ|1|2|3|4|./Ċ|x"),
        ("gpt-4o", "I'M|Ġthe|End|Ġ|123|4|./Ċ|x"),
        ("qwen35", "I|'M|ĠtheEnd|Ġ|1|2|3|4|./Ċ|x"),
        ("tekken", "I|'M|Ġthe|End|Ġ|1|2|3|4|./Ċ|x"),
        ("deepseek-coder", "I|'|M|ĠtheEnd|Ġ|1|2|3|4|./|Ċ|x"),
    ],
)
def test_each_pre_tokenizer_cuts_words_in_its_own_way(name, words):
    cut = PRE_TOKENIZERS[name].pre_tokenizer().pre_tokenize_str("I'M theEnd 1234./\nx")
    assert "|".join(word for word, _ in cut) == words


@pytest.mark.parametrize(("name", "words"), [("qwen2", 4), ("qwen35", 2), ("gpt-4o", 2)])
def test_which_pre_tokenizers_keep_combining_marks_with_their_letters(name, words):
    assert len(PRE_TOKENIZERS[name].pre_tokenizer().pre_tokenize_str("किताब!")) == words


def test_gemma_4_follows_its_merges_and_always_starts_with_bos():
    pieces = {"<bos>": 3, "▁": 1, "a": 1, "b": 1, "ab": 1, "▁a": 1, "\n": 1, "\n\n": 1, "<0x21>": 6}
    fields = {"model": "gemma4", "tokens": list(pieces), "token_type": list(pieces.values())}
    fields |= {"merges": ["a b", "▁ a", "\n \n"], "bos_token_id": 0, "add_bos_token": False}
    tokenizer = read_vocabulary({f"tokenizer.ggml.{k}": v for k, v in fields.items()}).tokenizer()
    assert "|".join(tokenizer.encode("a ab a\n\n!").tokens) == "bos|a|▁|ab|▁a|\n\n|<0x21>"


def test_suppressed_tokens_are_never_sampled(tmp_path, path):
    contents, suppressed = convert(write_checkpoint(tmp_path)), [END_OF_TURN, 10**6]
    contents.changed({"tokenizer.ggml.suppress_tokens": suppressed}).write(path)
    write_json(tmp_path / "generation_config.json", {"suppress_tokens": suppressed})
    params = SamplingParams(max_tokens=1, temperature=0, logit_bias={END_OF_TURN: 100, 50: 50})
    for model in (tmp_path, path):
        assert list(LLM(model).chat(HELLO, params)[0].outputs[0].token_ids) == [50]


def sentencepiece(**fields):
    pieces = {"<unk>": 2, "<s>": 3, "▁": 1, "a": 1, "b": 1, "ab": 1, "▁a": 1, "  ": 4, "<0x21>": 6}
    scores = [0, 0, -9, -9, -9, -2, -1, 0, 0]
    fields |= {"tokens": list(pieces), "token_type": list(pieces.values()), "scores": scores}
    return Vocabulary(model="llama", bos_token_id=1, **fields).tokenizer()


@pytest.mark.parametrize(
    ("fields", "text", "expected"),
    [
        ({}, "ab!?", "bos ▁a b <0x21> <unk>"),
        ({"add_bos_token": False}, " a<s>b", "▁ ▁a <s> ▁ b"),
        ({"add_space_prefix": False}, "ab   a", "bos ab    ▁a"),
        ({"add_eos_token": True, "eos_token_id": 0}, "a", "bos ▁a eos"),
    ],
)
def test_sentencepiece_joins_by_score_and_spaces_as_the_file_says(fields, text, expected):
    assert " ".join(sentencepiece(**fields).encode(text).tokens) == expected


@pytest.mark.parametrize(
    ("pre", "stated", "ids"),
    [
        ("llama-bpe", None, [BOS]),
        ("llama-bpe", False, []),
        ("qwen2", None, []),
        ("qwen2", True, [BOS]),
    ],
)
def test_bos_is_added_as_the_file_says_or_as_its_kind_does(llama, path, pre, stated, ids):
    llama.changed({"tokenizer.ggml.pre": pre, "tokenizer.ggml.add_bos_token": stated}).write(path)
    assert ModelMetadata.open(path).tokenizer.encode("", add_special_tokens=True) == ids


def test_a_token_that_users_defined_is_whole_and_stays_in_the_text(llama, path):
    tokens, types = (list(llama.metadata[f"tokenizer.ggml.{k}"]) for k in ("tokens", "token_type"))
    tokens[402], types[402] = "<tool_response> é", int(TokenType.USER_DEFINED)
    types[END_OF_TEXT] = int(TokenType.USER_DEFINED)
    changes = {"tokens": tokens, "token_type": types, "eot_token_id": 1}
    llama.changed({f"tokenizer.ggml.{key}": x for key, x in changes.items()}).write(path)

    tokenizer = (metadata := ModelMetadata.open(path)).tokenizer
    ids = tokenizer.encode("<tool_response> é<|endoftext|>", add_special_tokens=False)
    assert ids == [402, END_OF_TEXT]
    assert (
        tokenizer.decode(i for i in ids if i not in tokenizer.special_tokens) == "<tool_response> é"
    )
    assert (tokenizer.num_tokens, tokenizer.unused_tokens) == (403, (400, 401))
    assert metadata.generation.eos_token_ids == {END_OF_TEXT, 1, END_OF_TURN}


@pytest.mark.parametrize("kind", ["bytelevel", "sentencepiece"])
def test_turn_tokens_typed_as_normal_still_delimit_a_prompt_and_end_a_reply(tmp_path, path, kind):
    contents = convert(write_checkpoint(tmp_path, tokenizer=kind))
    types = list(contents.metadata["tokenizer.ggml.token_type"])
    types[:4] = [int(TokenType.NORMAL)] * 4
    changes = {"tokenizer.ggml.token_type": types, "tokenizer.ggml.eos_token_id": END_OF_TEXT}
    params = SamplingParams(max_tokens=4, logit_bias={END_OF_TURN: 100})
    original, read = (
        LLM(model).chat(HELLO, params)[0]
        for model in (tmp_path, contents.changed(changes).write(path))
    )
    assert read.prompt_token_ids == original.prompt_token_ids
    assert (read.outputs[0].finish_reason, read.outputs[0].text) == ("stop", "")


@pytest.mark.parametrize(
    ("token", "kind", "fields", "is_end", "is_control"),
    [
        ("<end_of_turn>", TokenType.NORMAL, {}, True, True),
        ("<|eot_id|>", TokenType.UNUSED, {}, True, True),
        ("<|file_sep|>", TokenType.USER_DEFINED, {}, True, True),
        ("<|tool_response>", TokenType.USER_DEFINED, {}, True, True),
        ("<start_of_turn>", TokenType.NORMAL, {}, False, True),
        ("</s>", TokenType.CONTROL, {}, True, True),
        ("</s>", TokenType.NORMAL, {}, False, False),
        ("</s>", TokenType.USER_DEFINED, {}, False, False),
        ("</s>", TokenType.NORMAL, {"chat_template": "{{ x }}</s>"}, True, True),
        ("<stop>", TokenType.NORMAL, {"eot_token_id": 1}, True, True),
        ("\n", TokenType.NORMAL, {"eos_token_id": 1}, True, False),
    ],
)
def test_which_tokens_end_a_reply(token, kind, fields, is_end, is_control):
    pieces = {"tokens": ["a", token], "token_type": [1, kind], "scores": [0, 0]}
    vocabulary = Vocabulary(model="llama", add_bos_token=False, **pieces, **fields)
    added = vocabulary.tokenizer().get_added_tokens_decoder()
    assert (1 in vocabulary.end_ids(), 1 in added and added[1].special) == (is_end, is_control)
