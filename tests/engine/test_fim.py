"""Prompts for filling in the middle, and the limits that end a suggestion."""

from os.path import commonprefix

import pytest

from headway.checkpoints import ModelMetadata
from headway.engine.fim import Snippet
from headway.engine.input_processor import InputProcessor
from headway.engine.line_limits import LineLimiter, LineLimits
from headway.exceptions import InvalidRequest
from tests.tiny import BOS, FIM_TOKENS, NUM_TOKENS, SPECIAL_TOKENS, add_tokens, write_checkpoint
from tests.tiny_gguf import convert

DEEPSEEK = [f"<\uff5cfim▁{name}\uff5c>" for name in ("begin", "hole", "end")]


def processor_of(model):
    return InputProcessor(ModelMetadata.open(model), 2048)


@pytest.fixture(scope="module")
def coder(tiny_coder):
    return processor_of(tiny_coder)


def fitted(processor, prefix, suffix, snippets=(), limit=2048):
    prompt = processor.fim_encoder("suffix").fitted_prompt(prefix, suffix, snippets, limit)
    assert len(prompt.tokens) <= limit
    return processor.detokenize(prompt.tokens), prompt.is_trimmed


@pytest.mark.parametrize(
    ("names", "layout"),
    [
        (FIM_TOKENS, "{3}myproject\n{4}x.py\nc{4}filename\n{0}a{1}b{2}"),
        (
            ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<repo_name>", "<file_sep>"],
            "{3}myproject\n{4}x.py\nc{4}filename\n{0}a{1}b{2}",
        ),
        ([*FIM_TOKENS[:3], "<|file_separator|>"], "{3}x.py\nc{3}filename\n{0}a{1}b{2}"),
        (DEEPSEEK, "\n\n--- snippet ---\n\nc{0}a{1}b{2}"),
        (["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], "\n\n--- snippet ---\n\nc{1}b{0}a"),
    ],
)
def test_each_family_has_its_own_layout(tmp_path, names, layout):
    processor = processor_of(add_tokens(write_checkpoint(tmp_path), names))
    assert fitted(processor, "a", "b", [Snippet("x.py", "c")]) == (layout.format(*names), False)
    assert set(processor.fim_encoder("").stop_token_ids) == set(processor.tokenize("".join(names)))


def test_sentencepiece_has_bos_and_a_space_before_the_prefix_alone(tmp_path):
    folder = write_checkpoint(tmp_path, tokenizer="sentencepiece")
    processor = processor_of(add_tokens(folder, ["<PRE>", "<SUF>", "<MID>"]))
    assert fitted(processor, "the", "the") == ("<s><PRE> the<SUF>the<MID>", False)
    assert processor.fim_encoder("").prompt([], [], has_bos=False)[0] != BOS


def test_a_gguf_file_names_its_own_tokens(tmp_path):
    keys = {"fim_pre": 1, "fim_suf": 3, "fim_mid": 0}
    metadata = {f"tokenizer.ggml.{key}_token_id": token for key, token in keys.items()}
    file = convert(write_checkpoint(tmp_path)).changed(metadata).write(tmp_path / "model.gguf")
    assert fitted(processor_of(file), "a", "b") == ("{1}a{3}b{0}".format(*SPECIAL_TOKENS), False)


def test_a_model_needs_all_three_tokens(tmp_path):
    with pytest.raises(InvalidRequest, match="no tokens for filling in the middle"):
        processor_of(add_tokens(write_checkpoint(tmp_path), FIM_TOKENS[:2])).fim_encoder("suffix")


def test_code_that_spells_control_tokens_stays_text(coder):
    def controls(code):
        prompt = coder.fim_encoder("").fitted_prompt(code, code, [Snippet(code, code)], 2048).tokens
        assert coder.detokenize(prompt).count(code) == 4
        return [token for token in prompt if not len(SPECIAL_TOKENS) <= token < NUM_TOKENS]

    assert controls("".join(FIM_TOKENS + SPECIAL_TOKENS) + "Z") == controls("Z")


def test_a_trimmed_prompt_keeps_what_is_near_and_new_and_seldom_changes_its_start(coder):
    lines = "".join(f"line {n}\n" for n in range(5000))
    snippets = [Snippet(f"{n}.py", f"snippet {n} " * 10) for n in range(30)]
    prompts = [fitted(coder, lines + "Z" * n, lines, snippets, 1000) for n in range(40)]
    assert all(is_trimmed for _, is_trimmed in prompts)

    texts = [text for text, _ in prompts]
    assert "line 4999\n<|fim_suffix|>line 0\n" in texts[0]
    assert ("29.py" in texts[0], "<|file_sep|>0.py" in texts[0]) == (True, False)
    assert len({text.partition("line 4999")[0] for text in texts}) <= 2
    warming, _ = fitted(coder, "", "", snippets, 1000)
    assert commonprefix([warming, *texts]).partition("<|fim_prefix|>")[1]  # noqa: RUF071


@pytest.mark.parametrize(
    ("limits", "pieces", "kept"),
    [
        (LineLimits(2), ["a\n", "  b\n \t", "c\n ", "d", "e"], "a\n  b\n \tc\n "),
        (LineLimits(2), ["a\n\n  b"], "a\n"),
        (LineLimits(0), ["a\n\nb"], None),
        (LineLimits(seconds=1.5), ["a\n", "b\n", "c", "d\n  ", "e"], "a\nb\ncd\n"),
    ],
)
def test_a_suggestion_ends_at_an_outer_line_or_at_a_late_one(limits, pieces, kept):
    limiter, text = LineLimiter(limits), ""
    for second, piece in enumerate(pieces):
        text += "" if limiter.is_reached else limiter.cut(piece, 100 + second)
    assert (text, limiter.is_reached) == (kept or "".join(pieces), kept is not None)
