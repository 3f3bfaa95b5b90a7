"""Runs llama.cpp's converter for each line of JSON arguments, and answers with its exit code.

The converter's own Python runs this file. Its imports take far longer than a small conversion, so
they happen once, and each conversion is a fork.
"""

import json
import os
import sys
from contextlib import suppress

import conversion
import convert_hf_to_gguf
from conversion.base import TextModel
from transformers import AutoConfig, AutoTokenizer  # noqa: F401

known_pre_tokenizer = TextModel.get_vocab_base_pre
known_config = AutoConfig.from_pretrained


def pre_tokenizer(model, tokenizer):
    """The converter knows tokenizers by a hash of their output. The tests' own cuts as GPT-2's."""
    with suppress(NotImplementedError):
        return known_pre_tokenizer(model, tokenizer)
    return "gpt-2"


def read_config(folder, **options):
    """The converter pins a transformers that lacks Qwen4, and then reads config.json itself. Newer
    ones rename its "full_attention" layers, and the converter would write them as not sparse."""
    config = known_config(folder, **options)
    if config.model_type.startswith("qwen4_exp"):
        raise ValueError(config.model_type)
    return config


AutoConfig.from_pretrained = read_config
TextModel.get_vocab_base_pre = pre_tokenizer
conversion.load_all_models()
for line in sys.stdin:
    if (child := os.fork()) == 0:
        log, *sys.argv[1:] = json.loads(line)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream.fileno())
        convert_hf_to_gguf.main()
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
