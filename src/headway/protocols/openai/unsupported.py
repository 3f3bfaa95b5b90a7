"""Fields of OpenAI and vLLM that would change the result, and that Headway does not implement."""

from headway.protocols.body import Unsupported

_IN_BOTH: Unsupported = {
    "allowed_token_ids": (),
    "bad_words": (),
    "best_of": (1,),
    "cache_salt": (),
    "grammar": ("",),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": (),
    "min_tokens": (0,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "structural_tag": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
}

IN_TEMPLATES: Unsupported = {
    "chat_template": (),
    "documents": (),
    "mm_processor_kwargs": ({},),
}

IN_CHAT: Unsupported = {
    **_IN_BOTH,
    **IN_TEMPLATES,
    "add_special_tokens": (False,),
    "audio": (),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": (),
    "modalities": (["text"],),
    "moderation": (),
    "store": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}

IN_COMPLETIONS: Unsupported = {**_IN_BOTH, "prompt_embeds": (), "suffix": ("",)}
