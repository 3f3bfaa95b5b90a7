"""One way to call every model of transformers, and to stop it between layers."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from headway.backends.interface import Pause, is_due

_CACHE_NAMES = ("past_key_values", "cache_params", "state")


class Paused(Exception):
    """Better work came, and the forward pass was given up."""


class Model:
    def __init__(self, module: Any, vocab_size: int) -> None:
        self.config = module.config.get_text_config(decoder=True)
        self.device: torch.device = module.device
        self.dtype: torch.dtype = module.dtype
        self.pause: Pause | None = None
        """What the passes from now on heed."""
        self._module = module
        self._vocab_size = vocab_size
        self._accepted = inspect.signature(module.forward).parameters.keys()
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepted), None)
        for stack in module.modules():
            if isinstance(stack, nn.ModuleList):
                for layer in stack.children():
                    layer.register_forward_pre_hook(self._heed_pause)

    def forward(
        self,
        tokens: Any,
        starts: Any,
        wanted: int,
        *,
        cache: Any = None,
        use_cache: bool = True,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """Runs (sequences, rows) `tokens`, which begin at the positions `starts`. Raises `Paused`.

        Returns the (sequences, wanted, vocab_size) logits of the last rows, and the cache.
        """
        self._heed_pause()
        ids = self.indices(tokens)
        rows = torch.arange(ids.shape[1], device=self.device)
        offered = {
            "position_ids": self.indices(starts)[:, None] + rows,
            "attention_mask": mask,
            "logits_to_keep": max(wanted, 1),
            "use_cache": use_cache,
            self._cache_name: cache,
        }
        given = {name: offered[name] for name in self._accepted if name in offered}
        output = self._module(input_ids=ids, return_dict=True, **given)
        logits = output.logits[:, output.logits.shape[1] - wanted :].float()
        if spare := self._vocab_size - logits.shape[-1]:
            logits = nn.functional.pad(logits, (0, spare), value=torch.finfo(torch.float16).min)
        return logits, output.get(self._cache_name)

    def indices(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self.device)

    def _heed_pause(self, *_: object) -> None:
        if is_due(self.pause):
            raise Paused
