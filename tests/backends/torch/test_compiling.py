"""The kernels as a GPU would get them. Triton's compiler needs none."""

from unittest.mock import patch

import pytest
import torch
import triton

from headway.backends.interface import SampleRequest, Scoring
from headway.backends.sampling import Sampling
from headway.backends.torch.device import TorchDevice
from tests.backends.torch.driver import Chunk, needs_gpu, open_backend, random_tokens, run
from tests.backends.torch.triton_modes import compiled_for
from tests.tiny import write_checkpoint

H100 = TorchDevice(torch.device("cpu"), "H100", 132, 232_448, has_pdl=True)
RTX_3090 = TorchDevice(torch.device("cpu"), "RTX 3090", 82, 101_376, has_pdl=False)

KERNELS = {
    "upload",
    "embed",
    "add_and_norm",
    "linear",
    "rotate_and_store",
    "attend",
    "merge",
    "sample",
}


def sequence(rows):
    tokens = random_tokens(rows)
    request = SampleRequest(Sampling(0, top_p=0.9, presence_penalty=1.0), tokens, rows, logprobs=2)
    return Chunk(tokens, range(rows // 16 + 1), samples=[request], scoring=Scoring(tokens[1:], 1))


@pytest.mark.parametrize(
    ("capability", "gpu", "family", "dtype", "head_dim"),
    [(90, H100, "qwen2", "bfloat16", 64), (86, RTX_3090, "gemma3_text", "float16", 256)],
    ids=["sm_90", "sm_86"],
)
def test_every_kernel_compiles_and_fits(capability, gpu, family, dtype, head_dim, tmp_path):
    shape = {"num_hidden_layers": 1, "head_dim": head_dim, "intermediate_size": 2048}
    write_checkpoint(tmp_path, family, dtype=dtype, **shape)
    with (
        patch("headway.backends.torch.backend.open_device", return_value=gpu),
        compiled_for(capability) as kernels,
    ):
        backend = open_backend(tmp_path, "cuda", max_model_len=2048)
        for rows in (1, 2048):
            run(backend, sequence(rows))

    assert {kernel.name.removeprefix("_") for kernel in kernels} == KERNELS
    assert max(kernel.metadata.shared for kernel in kernels) <= gpu.shared_memory
    for kernel in kernels:
        # One that may start early and did not wait would read its inputs before they are written.
        assert kernel.metadata.launch_pdl == ("griddepcontrol.wait" in kernel.asm["ptx"])


@needs_gpu
def test_nothing_is_compiled_while_serving(tmp_path):
    write_checkpoint(tmp_path, hidden_size=96, vocab_size=431)
    backend = open_backend(tmp_path, "cuda", max_model_len=2048, max_num_seqs=7)
    compiled = []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = lambda **details: compiled.append(details["repr"])
        for rows in (1, 2, 16, 17, 65, 66, 300, 2047):
            assert run(backend, sequence(rows))[0].finite
    assert compiled == []
