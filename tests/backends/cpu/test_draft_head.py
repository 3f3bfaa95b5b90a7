"""Qwen3.5's draft head. A mistake here changes no reply, and would show only as poor acceptance."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from headway.backends.cpu.backend import CpuPass
from headway.backends.interface import DraftRequest, Pause, SampleRequest
from headway.backends.sampling import Sampling
from headway.checkpoints import Checkpoint
from headway.engine.loading import load
from headway.engine.options import EngineOptions
from headway.engine.speculation.speculator import Speculator
from headway.llm import SamplingParams
from headway.urgency import Urgency
from tests.backends.cpu.passes import batch, open_backend
from tests.drafting import make_rows_free
from tests.engine.test_invariance import small_pools
from tests.published import Random, qwen3_5
from tests.reference import reference_model
from tests.tiny import NUM_TOKENS

TOKENS = np.random.default_rng(0).integers(4, NUM_TOKENS, 40).tolist()
GREEDY = Sampling(0, temperature=0)
THREE = DraftRequest(3, 0, NUM_TOKENS)


def reference_head(case, folder):
    """transformers has no draft head, so this puts one together from its layer and its norm.

    Gives a function from known tokens and drafts to the probabilities at each draft's place.
    """
    import torch

    model = reference_model(folder)
    body, config = model.get_decoder(), model.config.get_text_config()
    stored = {k: torch.tensor(v) for k, v in case.tensors(case.text_config, Random(0))}
    head = {k.removeprefix("mtp."): v for k, v in stored.items() if k.startswith("mtp.")}
    for stack, parts in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
        if experts := range(getattr(config, "num_experts", 0)):
            name = "layers.0.mlp.experts.{}.{}_proj.weight".format
            each = [torch.cat([head.pop(name(i, part)) for part in parts]) for i in experts]
            head[f"layers.0.mlp.experts.{stack}_proj"] = torch.stack(each)
    layer = type(body.layers[-1])(config, config.layer_types.index("full_attention"))
    width, names = config.hidden_size, ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    mtp = torch.nn.ModuleDict({name: type(body.norm)(width, config.rms_norm_eps) for name in names})
    mtp.update(
        {"fc": torch.nn.Linear(2 * width, width, False), "layers": torch.nn.ModuleList([layer])}
    )
    mtp.requires_grad_(False).load_state_dict(head)

    def probabilities(known, drafts):
        outputs = body(torch.tensor([known[:-1]]), use_cache=False).last_hidden_state
        previous = torch.cat([torch.zeros(1, 1, width), outputs], 1)
        for count in range(len(drafts)):
            embedded = body.embed_tokens(torch.tensor([known + drafts[:count]]))
            pair = mtp.pre_fc_norm_embedding(embedded), mtp.pre_fc_norm_hidden(previous)
            x, length = mtp.fc(torch.cat(pair, -1)), len(known) + count
            rotations = body.rotary_emb(x, torch.arange(length).expand(3, 1, -1))
            mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
            last = mtp.norm(layer(x, position_embeddings=rotations, attention_mask=mask))[:, -1:]
            previous = torch.cat([previous, last], 1)
            yield model.lm_head(last)[0, 0, :NUM_TOKENS].softmax(-1).numpy()

    return probabilities


def drafted(checkpoint, request=THREE, sampling=GREEDY, pause=None, variant=None):
    """The output of a step that runs `TOKENS` as a prompt."""
    backend = open_backend(checkpoint.with_draft_head(), variant, num_tokens=NUM_TOKENS)
    work = batch((TOKENS, 0, range(4)), samples=[[SampleRequest(sampling, TOKENS, 40, None)]])
    started = backend.begin(replace(work, draft_requests=[request]))
    assert started.advance(None)
    started.draft(results := started.results(), pause)
    return results[0]


@pytest.mark.parametrize(
    "case",
    [
        qwen3_5.DENSE,
        qwen3_5.MOE,
        qwen3_5.DENSE.changed("padded", **qwen3_5.SMALL | {"hidden_size": 40}),
    ],
    ids=str,
)
def test_drafts_are_those_of_the_reference(tmp_path, case):
    folder = case.write(tmp_path, dtype="float32")
    output = drafted(Checkpoint.open(folder))
    expected = np.stack([*reference_head(case, folder)(TOKENS + output.tokens, output.drafts)])

    assert len(output.drafts) == 3
    assert output.drafts == expected.argmax(1).tolist()
    np.testing.assert_allclose(output.draft_probabilities, expected.max(1), rtol=0.01)


@pytest.mark.parametrize("case", [x for x in qwen3_5.CASES if x.gguf.exists()], ids=str)
def test_a_converted_file_drafts_as_its_checkpoint_does(published, case):
    """On a build that rounds no inputs, since the file's order of heads would round otherwise."""
    checkpoints = map(Checkpoint.open, (published(case), case.gguf))
    ours, converted = (drafted(each, variant="portable") for each in checkpoints)
    assert len(ours.drafts) == 3
    assert converted.drafts == ours.drafts
    np.testing.assert_allclose(converted.draft_probabilities, ours.draft_probabilities, rtol=0.03)


def test_drafts_depend_only_on_the_tokens_before_them(published):
    """Through chunks, batches, cache hits, preemptions, pauses, and right and wrong drafts."""
    folder, draft, advance = published(qwen3_5.PREDICTING), CpuPass.draft, CpuPass.advance
    prompts = [TOKENS, TOKENS[:32] + TOKENS[:5], 3 * TOKENS, TOKENS[:1]]
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, frequency_penalty=0.5)
    seen, paused = {}, set()

    def record(self, results, pause):
        draft(self, results, None)
        ends = self.batch.counts.cumsum()
        for samples, result, end in zip(self.batch.samples, results, ends, strict=True):
            if len(result.drafts) == 3:
                verified = [*self.batch.tokens[end - len(samples) + 1 : end], None]
                kept = 1 + np.argmax(np.not_equal(verified, result.tokens))
                known = (*samples[0].history, *result.tokens[:kept])
                seen.setdefault(known, []).append((*result.drafts, *result.draft_probabilities))

    def pause_before_the_head(self, pause):
        if self.layers:
            self.model.run(self.activations(), self.batch, None, self.layers, None)
            self.layers = range(0)
            assert not advance(self, Pause(np.zeros(1, np.int32), 1))
            paused.add(len(self.batch.counts))
            return False
        return advance(self, pause)

    def run(loaded, prompts, priority=0):
        for prompt in prompts:
            loaded.core.add(loaded.input_processor.requests(prompt, params, Urgency(priority)))
        while loaded.core.has_work:
            yield from loaded.core.step()

    def always_three(self, step):
        return self.head.requests(
            step, {c.sequence: (3, 0) for c in step.chunks if c.ends_sequence}
        )

    with (
        patch.object(Speculator, "draft_requests", always_three),
        patch.object(CpuPass, "draft", record),
    ):
        for prompt in prompts:  # alone, and one token a step
            loaded = load(folder, EngineOptions(device="cpu"))
            with patch.object(loaded.core.speculator, "stepped"):
                list(run(loaded, [prompt]))
        alone = set(seen)

        with small_pools(pages=14, slots=20):
            loaded = load(folder, EngineOptions(device="cpu", max_num_seqs=4))
        make_rows_free(loaded.core)
        with patch.object(CpuPass, "advance", pause_before_the_head):
            deltas = [*run(loaded, prompts), *run(loaded, prompts)]

    assert set(seen) == alone
    assert sum(map(len, seen.values())) > len(alone) + 50
    assert all(len(set(each)) == 1 for each in seen.values())
    assert any(delta.cached_tokens for delta in deltas)
    assert max(paused) > 1


def test_the_head_samples_with_the_settings_of_the_request(published):
    checkpoint = Checkpoint.open(published(qwen3_5.PREDICTING))
    assert drafted(checkpoint, sampling=replace(GREEDY, logit_bias={7: 100})).drafts == [7, 7, 7]


def test_the_head_stops_when_it_is_told_to(published):
    checkpoint = Checkpoint.open(published(qwen3_5.DENSE))
    whole = drafted(checkpoint)
    first, second, _ = whole.draft_probabilities
    least = first * (1 + second) / 2

    assert drafted(checkpoint, THREE._replace(most=1)).drafts == whole.drafts[:1]
    assert drafted(checkpoint, THREE._replace(min_probability=least)).drafts == whole.drafts[:2]
    assert drafted(checkpoint, pause=Pause(np.zeros(1, np.int32), 1)).drafts == []


@pytest.mark.parametrize("int8", [False, True])
def test_scoring_fewer_ids_gives_the_same_logits_for_those(published, variant, int8):
    checkpoint = Checkpoint.open(published(qwen3_5.DENSE))
    checkpoint = checkpoint.as_int8() if int8 else checkpoint
    kernels = open_backend(checkpoint, variant)._model.kernels
    hidden, (whole, part) = Random(0).normal(70, 64), np.zeros((2, 70, 416), np.float32)
    kernels.logits(whole, hidden)
    kernels.logits(part, hidden, 70)

    np.testing.assert_array_equal(part[:, :96], whole[:, :96])
    assert not part[:, 96:].any()
    assert max(drafted(checkpoint, THREE._replace(num_tokens=70), variant=variant).drafts) < 70
