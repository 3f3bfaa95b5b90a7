"""One way to call every model of transformers, and to stop it between layers."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from headway.backends.interface import Pause, is_due

_CACHE_NAMES = ("past_key_values", "cache_params", "state")


class ForwardInterrupted(Exception):
    """More urgent work arrived, and the forward pass was abandoned between two layers."""


class TransformersModel:
    """Wraps a model's module, and passes it only the arguments that its `forward` accepts."""

    def __init__(self, module: Any, vocab_size: int) -> None:
        self.config = module.config.get_text_config(decoder=True)
        self.device: torch.device = module.device
        self.dtype: torch.dtype = module.dtype
        self.pause: Pause | None = None
        """Checked before each layer."""
        self._module = module
        self._vocab_size = vocab_size
        self._accepted = inspect.signature(module.forward).parameters.keys()
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepted), None)
        for stack in module.modules():
            if isinstance(stack, nn.ModuleList):
                for layer in stack.children():
                    layer.register_forward_pre_hook(self._check_pause)

    def forward(
        self,
        tokens: Any,
        starts: Any,
        num_logits: int,
        *,
        cache: Any = None,
        use_cache: bool = True,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """Runs (sequences, rows) `tokens`, which begin at the positions `starts`.

        Returns the (sequences, num_logits, vocab_size) logits of the last rows, and the cache.
        Raises `ForwardInterrupted` when the pause is due.
        """
        self._check_pause()
        ids = self.indices(tokens)
        rows = torch.arange(ids.shape[1], device=self.device)
        offered = {
            "position_ids": self.indices(starts)[:, None] + rows,
            "attention_mask": mask,
            "logits_to_keep": max(num_logits, 1),
            "use_cache": use_cache,
            self._cache_name: cache,
        }
        given = {name: offered[name] for name in self._accepted if name in offered}
        output = self._module(input_ids=ids, return_dict=True, **given)
        logits = output.logits[:, output.logits.shape[1] - num_logits :].float()
        if missing := self._vocab_size - logits.shape[-1]:
            logits = nn.functional.pad(logits, (0, missing), value=torch.finfo(torch.float16).min)
        return logits, output.get(self._cache_name)

    def indices(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self.device)

    def _check_pause(self, *_: object) -> None:
        if is_due(self.pause):
            raise ForwardInterrupted
