"""Kernels that disagree with plain torch, or do not compile, are found as a model loads."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from sentence_transformers import SentenceTransformer

from headway.backends.interface import BackendOptions
from headway.backends.torch import TorchBackend, decoder, encoder, sampler
from headway.backends.torch.blocks import KernelError
from headway.backends.torch.device import open_device
from headway.backends.torch.encoder import TorchCausalEncoder
from headway.checkpoints import Checkpoint
from headway.device.turn import SoleTurn
from headway.engine.loading import load_stage
from headway.engine.options import EngineOptions
from headway.exceptions import EngineError
from headway.llm import LLM, SamplingParams
from headway.models.blocks.basic import RMSNorm
from headway.models.blocks.feed_forward import ClampedSwiGLU
from headway.models.blocks.recurrent import ShortConv
from tests.backends.torch.driver import open_backend, random_tokens
from tests.backends.torch.test_encoders import TEXTS, Model
from tests.backends.torch.test_engine import GREEDY, assert_greedy
from tests.backends.torch.triton_modes import compiled_for
from tests.published import distinct_cases
from tests.tiny import write_checkpoint
from tests.tiny_encoders import write_causal_embedder, write_encoder
from tests.tiny_gguf import convert

SMALL = {"max_model_len": 16, "max_num_seqs": 1}
UNINTERPRETED = {name: vars(triton.JITFunction)[name] for name in ("run", "__call__")}


@triton.jit
def _uncompilable(out):
    tl.store(out + tl.arange(0, 3), 0)  # the length must be a power of two


def spoil(module, name, change=lambda out: out.mul_(1.2)):
    """The kernel runs, and then its output is changed."""
    kernel = getattr(module, name)

    def launch(out, *arguments, **options):
        kernel(out, *arguments, **options)
        change(out)

    return patch.object(module, name, launch)


def fail_to_compile(module, name):
    def launch(out, *arguments, **options):
        with patch.multiple(triton.JITFunction, **UNINTERPRETED), compiled_for(90):
            _uncompilable[(1,)](out)

    return patch.object(module, name, launch)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), dtype="float32", num_hidden_layers=2)


@pytest.fixture
def gpu(device, monkeypatch, tmp_path):
    """A machine on which "auto" finds a GPU, which is the tests' device."""
    found = open_device(device)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("headway.engine.devices.DRIVER_FILES", [tmp_path])
    for module in ("device", "backend"):
        monkeypatch.setattr(f"headway.backends.torch.{module}.open_device", lambda name: found)
    return found


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "granite"])
def test_sound_kernels_pass_for_a_last_stage(family, device, tmp_path):
    shape = {"num_hidden_layers": 2, "sliding_window": 2, "max_window_layers": 0}
    write_checkpoint(tmp_path, family, dtype="float16", **shape)
    open_backend(tmp_path, device, range(1, 2), max_model_len=4, max_num_seqs=1).check()


def test_sound_kernels_are_kept_without_a_warning(tmp_path, gpu, caplog, monkeypatch):
    monkeypatch.setattr("headway.backends.torch.inputs._BUCKET_SIZES", (32,))
    model = write_checkpoint(tmp_path / "llm", dtype="float16", num_hidden_layers=1)
    options = EngineOptions(max_model_len=32, max_num_seqs=1)
    stage = load_stage(Checkpoint.open(model), options, lambda on: SoleTurn())
    monkeypatch.setattr("headway.backends.torch.encoder.CAUSAL_BATCH_TOKENS", 16)
    embedder = Model(write_causal_embedder(tmp_path / "embedder", num_hidden_layers=2), gpu)
    assert isinstance(stage.backend, TorchBackend)
    assert isinstance(embedder.backend, TorchCausalEncoder)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("module", "name", "change", "what"),
    [
        (decoder, "attend", lambda out: out.fill_(torch.nan), "hidden states"),
        (decoder, "rotate_and_store", lambda out: out.mul_(1.1), "hidden states"),
        (decoder, "linear", lambda out: out.shape[-1] == 416 and out.mul_(1.02), "logits"),
        (sampler, "sample_tokens", lambda out: out.fill_(7), "token drawn"),
    ],
    ids=["attention", "rope", "head", "sampling"],
)
def test_each_kernels_fault_is_found(folder, device, module, name, change, what):
    with spoil(module, name, change), pytest.raises(KernelError, match=what):
        open_backend(folder, device, range(1, 2), **SMALL).check()


def changed(block, path, value):
    """A copy in which the field at a dotted path is replaced. In `layers`, the last one changes."""
    name, _, rest = path.partition(".")
    if name == "layers":
        return replace(block, layers=(*block.layers[:-1], changed(block.layers[-1], rest, value)))
    return replace(block, **{name: changed(getattr(block, name), rest, value) if rest else value})


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("layers.ffn.gated", False, "a block that layer 1 has"),
        ("layers.mixer", ShortConv(channels=64, taps=3), "the block ShortConv"),
        ("layers.ffn.activation", ClampedSwiGLU(1.7, 7.0), "the block ClampedSwiGLU"),
        ("layers.mixer.sinks", True, "the option Attention.sinks"),
        ("layers.mixer.rope.magnitude", 1.2, "the option Rope.magnitude"),
        ("layers.mixer.rope.frequencies", (1.0,), "RoPE on a part of each head"),
        ("layers.output_scale", True, "the option LayerSpec.output_scale"),
        ("head.softcap", 30.0, "the option LMHead.softcap"),
        ("embedding.norm", RMSNorm(1e-6), "the model's embedding"),
    ],
)
def test_what_the_kernels_lack_is_refused_before_any_weight_is_read(
    folder, device, path, value, named
):
    spec = changed(Checkpoint.open(folder).spec, path, value)
    with pytest.raises(KernelError, match=f"lack {named}"):
        TorchBackend(SimpleNamespace(spec=spec), BackendOptions(16, 1, None, 400), device)


def test_a_fault_in_one_bucket_alone_is_found(folder, device):
    def in_larger_bucket(out):
        return out.shape[1] == 16 and out.mul_(1.2)

    with spoil(decoder, "linear", in_larger_bucket), pytest.raises(KernelError):
        open_backend(folder, device, range(1), **SMALL).check()


@pytest.mark.parametrize(
    ("fault", "asked", "reason"),
    [(spoil, "auto", "disagree with plain torch"), (fail_to_compile, "cuda", "CompilationError")],
)
def test_a_model_takes_the_transformers_path_and_says_so(folder, gpu, caplog, fault, asked, reason):
    with fault(decoder, "attend"):
        llm = LLM(folder, device=asked, **SMALL)
        (output,) = llm.generate(random_tokens(5), GREEDY)
    assert_greedy(folder, output)
    (line,) = caplog.messages
    assert "runs through transformers, because the GPU kernels" in line
    assert reason in line


@pytest.mark.parametrize("case", [c for c in distinct_cases() if "gemma3" not in c.name], ids=str)
def test_a_family_that_the_kernels_lack_gives_the_cpus_logprobs(published, gpu, caplog, case):
    """Through transformers, or on the CPU if its weights are quantised."""
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    on_cpu, on_gpu = (
        LLM(published(case), device=device, **SMALL).generate(random_tokens(15), params)[0]
        for device in ("cpu", "auto")
    )
    (line,) = caplog.messages
    is_quantised = "quantization_config" in case.config
    assert ("on the CPU" if is_quantised else "transformers, because the GPU kernels lack") in line
    expected, found = (
        [each.logprob for entry in output.prompt_logprobs[1:] for each in entry.values()]
        for output in (on_cpu, on_gpu)
    )
    assert np.median(np.abs(np.subtract(found, expected))) < 0.1


@pytest.mark.parametrize("kind", ["stage", "gguf"])
def test_what_transformers_cannot_run_takes_the_cpu_or_is_refused(
    folder, gpu, tmp_path, caplog, kind
):
    convert(folder).stored_as("F16").write(file := tmp_path / "tiny.gguf")
    checkpoint = Checkpoint.open(folder, range(1)) if kind == "stage" else Checkpoint.open(file)
    taken = []
    with spoil(decoder, "attend"):
        load_stage(checkpoint, EngineOptions(**SMALL), lambda on: taken.append(on) or SoleTurn())
        with pytest.raises(EngineError, match=r"disagree.*use the device cpu"):
            load_stage(checkpoint, EngineOptions(device="cuda", **SMALL), lambda on: SoleTurn())
    assert taken == ["cpu"]
    (line,) = caplog.messages
    assert line.startswith("Running on the CPU")
    assert "disagree with plain torch" in line


@pytest.mark.parametrize("fault", [spoil, fail_to_compile])
@pytest.mark.parametrize(
    ("write", "module", "name"),
    [(write_encoder, encoder, "attend_packed"), (write_causal_embedder, decoder, "attend")],
    ids=["bert", "causal"],
)
def test_an_encoder_takes_plain_torch_and_says_so(
    tmp_path, gpu, caplog, monkeypatch, fault, write, module, name
):
    monkeypatch.setattr("headway.backends.torch.plain._ROWS_AT_ONCE", 50)
    write(tmp_path, dtype="float32", num_hidden_layers=2)
    with fault(module, name):
        model = Model(tmp_path, gpu)
        vectors = model.run(TEXTS)
    (line,) = caplog.messages
    assert line.startswith("The embedder runs on plain torch")
    assert ("CompilationError" if fault is fail_to_compile else "disagree") in line
    assert "plain torch" in model.backend.description
    np.testing.assert_allclose(vectors, SentenceTransformer(str(tmp_path)).encode(TEXTS), atol=1e-3)
