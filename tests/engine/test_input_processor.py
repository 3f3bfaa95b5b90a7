from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from headway.checkpoints import Checkpoint
from headway.engine.input_processor import InputProcessor
from headway.engine.messages import Request
from headway.engine.params import SamplingParams
from headway.exceptions import InvalidRequest
from headway.urgency import Urgency
from tests.tiny import BOS, CHATML, END_OF_TEXT, END_OF_TURN, update_json, write_checkpoint

MAX_LEN = 128
VOCAB_SIZE = 416
HELLO = {"role": "user", "content": "Hello"}


def processor_of(model: Path | str) -> InputProcessor:
    return InputProcessor(Checkpoint.open(model), MAX_LEN)


def with_template(folder: Path, template: str | None) -> InputProcessor:
    update_json(write_checkpoint(folder) / "tokenizer_config.json", chat_template=template)
    return processor_of(folder)


@pytest.fixture(scope="module")
def input_processor(tiny_model) -> InputProcessor:
    return processor_of(tiny_model)


def one_request(input_processor: InputProcessor, prompt="Hello", **params) -> Request:
    (request,) = input_processor.requests(prompt, SamplingParams(**params), Urgency())
    return request


def chat_text(input_processor: InputProcessor, *messages, **options) -> str:
    return input_processor.detokenize(input_processor.chat_prompt(list(messages), **options).tokens)


def refused(field: str, cause: str):
    return pytest.raises(InvalidRequest, match=cause, check=lambda error: error.field == field)


class TestRequests:
    def test_text_and_its_ids_give_the_same_prompt(self, input_processor):
        ids = input_processor.tokenize("Hello 🌊")
        assert one_request(input_processor, "Hello 🌊").prompt == ids
        assert one_request(input_processor, np.array(ids)).prompt == ids
        assert input_processor.detokenize(ids) == "Hello 🌊"

    @pytest.mark.parametrize("control", ["", "<|im_end|>"])
    def test_half_an_emoji_becomes_a_replacement_character(self, input_processor, control):
        def prepared(half):
            text = f"{half}a{control}🌊{half}"
            chat = input_processor.chat_prompt([HELLO | {"content": text}])
            request = one_request(input_processor, text, stop=half)
            return chat.tokens, request.prompt, request.stop

        assert prepared("\ud83c") == prepared("\udf0a") == prepared("\ufffd")

    def test_every_parameter_reaches_the_request(self, input_processor):
        sampling = {
            "temperature": 0.5,
            "top_k": 5,
            "top_p": 0.9,
            "min_p": 0.1,
            "repetition_penalty": 1.2,
            "presence_penalty": 0.3,
            "frequency_penalty": 0.4,
            "logit_bias": {7: 2.0},
        }
        others = {"max_tokens": 3, "stop": ("x",), "logprobs": 2, "prompt_logprobs": 0}
        urgency = Urgency(-10, tenant="acme")

        (request,) = input_processor.requests(
            "Hello", SamplingParams(**sampling, **others), urgency
        )

        assert {name: getattr(request.sampling, name) for name in sampling} == sampling
        assert {name: getattr(request, name) for name in others} == others
        assert request.urgency == urgency

    def test_the_checkpoints_defaults_fill_only_what_is_left_out(self, tmp_path):
        folder = write_checkpoint(tmp_path)
        update_json(folder / "generation_config.json", temperature=0.6, top_k=20, top_p=0.8)

        sampling = one_request(processor_of(folder), temperature=0, top_k=-1).sampling

        assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0, 0, 0.8)

    def test_extreme_values_become_ones_that_float32_can_hold(self, input_processor):
        sampling = one_request(input_processor, temperature=1e-6, top_k=2**40, top_p=0).sampling
        assert (sampling.temperature, sampling.top_k) == (0, 0)
        assert 0 < np.float32(sampling.top_p) < 1e-7

    def test_every_end_of_turn_id_stops_a_reply_unless_ignored(self, input_processor):
        ends = {END_OF_TURN, END_OF_TEXT}
        assert one_request(input_processor, stop_token_ids=[9]).stop_token_ids == {9} | ends
        assert one_request(input_processor, stop_token_ids=[9], ignore_eos=True).stop_token_ids == {
            9
        }

    def test_each_choice_has_its_own_id_and_seed(self, input_processor):
        def choices(**params):
            return input_processor.requests("Hello", SamplingParams(**params), Urgency())

        requests = choices(n=3, seed=1) + choices(n=3, seed=2) + choices(n=3) + choices(n=3)

        assert len({request.id for request in requests}) == 12
        assert len({request.sampling.seed for request in requests}) == 12
        assert choices(seed=1)[0].sampling == requests[0].sampling

    def test_only_a_completion_continues_its_prompt(self, input_processor):
        assert one_request(input_processor, [5]).continues_text
        assert not one_request(input_processor, input_processor.chat_prompt([HELLO])).continues_text

    @pytest.mark.parametrize(
        "prompt", ["", [], [VOCAB_SIZE], [-1], [1.0], [True], ["a"], [[1]], b"a", None, 5]
    )
    def test_a_bad_prompt_is_refused(self, input_processor, prompt):
        with refused("prompt", "^prompt must"):
            one_request(input_processor, prompt)

    def test_ids_outside_the_vocabulary_are_refused_wherever_they_are(self, input_processor):
        cause = f"from 0 to {VOCAB_SIZE - 1}; got {VOCAB_SIZE}"
        with refused("logit_bias", cause):
            one_request(input_processor, logit_bias={VOCAB_SIZE: 1})
        with refused("stop_token_ids", cause):
            one_request(input_processor, stop_token_ids=[VOCAB_SIZE])
        with refused("tokens", cause):
            input_processor.detokenize([VOCAB_SIZE])


class TestLength:
    @pytest.mark.parametrize(
        ("length", "asked", "granted"),
        [(100, 28, 28), (100, 29, 28), (100, None, 28), (MAX_LEN, 0, 0)],
    )
    def test_a_request_may_fill_the_context(self, input_processor, length, asked, granted):
        assert one_request(input_processor, [5] * length, max_tokens=asked).max_tokens == granted

    @pytest.mark.parametrize(("chat", "field"), [(False, "prompt"), (True, "messages")])
    @pytest.mark.parametrize(("length", "asked"), [(129, 0), (128, 1), (128, None)])
    def test_the_prompt_is_blamed_when_it_leaves_no_room(
        self, input_processor, chat, field, length, asked
    ):
        tokens = [5] * length
        prompt = replace(input_processor.chat_prompt([HELLO]), tokens=tokens) if chat else tokens
        with refused(field, f"128 tokens; got {length}"):
            one_request(input_processor, prompt, max_tokens=asked)

    def test_a_huge_text_is_refused_from_its_beginning(self, input_processor):
        text, tokenizer = "tide " * 1_000_000, input_processor.tokenizer
        with mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
            with refused("prompt", "128 tokens; got more than"):
                one_request(input_processor, text)
            with refused("messages", "128 tokens; got more than"):
                input_processor.chat_prompt([{"role": "user", "content": text}])
        assert sum(len(call.args[0]) for call in encode.call_args_list) < 10_000

    def test_a_long_text_of_few_tokens_is_kept_whole(self, real_model):
        input_processor = processor_of(real_model)
        text = "-" * 5000
        assert (
            input_processor.detokenize(one_request(input_processor, text, max_tokens=1).prompt)
            == text
        )


class TestChat:
    def test_a_real_prompt_agrees_with_transformers(self, real_model):
        from transformers import AutoTokenizer

        messages = [HELLO, {"role": "assistant", "content": "Hi 🌊"}, HELLO]
        expected = AutoTokenizer.from_pretrained(real_model).apply_chat_template(
            messages, add_generation_prompt=True
        )
        assert processor_of(real_model).chat_prompt(messages).tokens == expected["input_ids"]

    def test_there_is_one_bos_however_a_prompt_is_made(self, tmp_path):
        input_processor = processor_of(write_checkpoint(tmp_path, tokenizer="sentencepiece"))
        prompts = [
            input_processor.chat_prompt([HELLO]).tokens,
            *(one_request(input_processor, text).prompt for text in ("Hello", "<s>Hello", "")),
        ]
        assert [(prompt[0], prompt.count(BOS)) for prompt in prompts] == [(BOS, 1)] * 4

    @pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
    def test_any_role_may_send_parts_or_nothing(self, input_processor, role):
        parts = [{"type": "text", "text": "a"}, {"type": "refusal", "refusal": "b"}]
        messages = [{"role": role, "content": content} for content in (parts, None, [])]
        assert chat_text(input_processor, *messages, add_generation_prompt=False) == "".join(
            f"<|im_start|>{role}\n{text}<|im_end|>\n" for text in ("a\nb", "", "")
        )

    def test_a_template_sees_extra_keys_and_arguments_but_not_empty_keys(self, tmp_path):
        input_processor = with_template(
            tmp_path, "{{ mood }} {{ messages[0] | tojson(sort_keys=true) }}"
        )
        message = HELLO | {"name": "Ann", "tool_calls": [], "refusal": None}
        assert (
            chat_text(input_processor, message, template_kwargs={"mood": "calm"})
            == 'calm {"content": "Hello", "name": "Ann", "role": "user"}'
        )

    def test_a_prefill_is_kept_as_it_is_and_its_turn_is_left_open(self, tmp_path):
        input_processor = with_template(
            tmp_path, CHATML.replace("message.content", "(message.content | trim)")
        )
        prefill = {"role": "assistant", "content": " Well,\n"}
        text = chat_text(input_processor, HELLO, prefill, continue_final_message=True)
        assert text == chat_text(input_processor, HELLO) + " Well,\n"
        prompt = input_processor.chat_prompt([HELLO, prefill], continue_final_message=True)
        assert one_request(input_processor, prompt).continues_text
        with refused("messages", r"messages\[0\] cannot be continued"):
            input_processor.chat_prompt([HELLO], continue_final_message=True)

    def test_developer_becomes_system_unless_the_template_knows_it(self, input_processor, tmp_path):
        message = {"role": "developer", "content": "Be brief"}
        knowing = with_template(tmp_path, "{% set trusted = ['developer'] %}" + CHATML)
        assert chat_text(input_processor, message).startswith("<|im_start|>system\nBe brief")
        assert chat_text(knowing, message).startswith("<|im_start|>developer\nBe brief")

    def test_a_message_that_the_template_drops_is_refused(self, tmp_path):
        input_processor = with_template(
            tmp_path,
            "{% for m in messages if m.role == 'user' %}{{ m.content | trim }}{% endfor %}",
        )
        assert chat_text(input_processor, {"role": "user", "content": " Hello "}) == "Hello"
        with refused("messages", r"drop messages\[1\], whose role is 'assistant'"):
            input_processor.chat_prompt([HELLO, HELLO | {"role": "assistant"}])

    @pytest.mark.parametrize(
        ("messages", "cause"),
        [
            ([], "at least one message"),
            ("Hello", "at least one message"),
            (["Hello"], r"messages\[0\] must have a role"),
            ([HELLO, {"role": "wizard", "content": "a"}], r"messages\[1\].role .* 'wizard'"),
            ([{"content": "a"}], "role"),
            ([HELLO | {"content": 5}], "content must be a string"),
            ([HELLO | {"content": [{"type": "image_url"}]}], r"content\[0\] .* 'image_url'"),
            ([HELLO | {"content": [{"type": "text", "text": 5}]}], r"content\[0\] must be"),
        ],
    )
    def test_bad_messages_are_refused(self, input_processor, messages, cause):
        with refused("messages", cause):
            input_processor.chat_prompt(messages)

    @pytest.mark.parametrize(
        ("template", "cause"),
        [
            (None, "no chat template"),
            ("{{ raise_exception('Roles must\\nalternate') }}", "Roles must alternate"),
            ("{{ messages[0].content + 1 }}", "concatenate"),
        ],
    )
    def test_a_templates_failure_is_a_bad_request(self, tmp_path, template, cause):
        with refused("messages", cause):
            with_template(tmp_path, template).chat_prompt([HELLO])

    def test_template_arguments_cannot_replace_the_messages(self, input_processor):
        with refused("chat_template_kwargs", "cannot set messages"):
            input_processor.chat_prompt([HELLO], template_kwargs={"messages": []})
