"""A model split into stages, through its handle."""

import os
import random
import signal
from itertools import islice

import pytest

from headway import exceptions, serve
from headway.cli.drawing import as_text, of_app, of_running
from headway.llm import LLM, SamplingParams
from tests.deployments.conftest import replicas
from tests.engine import templates
from tests.engine.chat.test_hints import SYSTEM, user
from tests.published import qwen3_5
from tests.runtime.conftest import embedded_only, eventually
from tests.tiny import update_json, write_checkpoint

pytestmark = pytest.mark.usefixtures("runtime")

PAGE_BYTES = 16 * 4 * 2 * 2 * 17 * 2  # tokens, layers, K and V, heads, head_dim and a scale, int16
LONG = {"prompt": "Hello", "max_tokens": 300, "ignore_eos": True, "seed": 1}


def split(model, stages=2, **options):
    return serve.run(serve.model(model, served_model_name="llm", stages=stages, **options))


def text_of(chunks):
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


def kill(stage):
    """Waits until the stage has a replica, and then until its death is known."""
    name = f"llm/stage-{stage}"
    os.kill(pid := eventually(lambda: replicas(name))[0], signal.SIGKILL)
    eventually(lambda: pid not in replicas(name))


def test_replies_are_the_unsplit_models_bit_for_bit(tmp_path):
    """Too few slots and pages, so that sequences are preempted while their steps are under way."""
    model = write_checkpoint(tmp_path, "gemma3_text", shards=3)
    devices = ",".join(f"cpu:{core}" for core in [*sorted(os.sched_getaffinity(0)) * 3][:3])
    llm = split(model, 3, max_num_seqs=4, kv_cache_memory=24 * PAGE_BYTES, device=devices)
    whole = serve.run(serve.model(model), name="whole")
    chance = random.Random(0)
    asks = [
        {
            "prompt": [9] * 40 + chance.choices(range(4, 400), k=chance.randint(1, 90)),
            "seed": seed,
            "priority": chance.choice([-10, 0, 10]),
            "echo": seed % 3 == 0,
            "frequency_penalty": seed % 2,
            "max_tokens": 30,
            "logprobs": 2,
        }
        for seed in range(18)
    ]
    expected, found = ([each.completions.remote(**ask) for ask in asks] for each in (whole, llm))
    assert [r.result()["choices"] for r in found] == [r.result()["choices"] for r in expected]
    again = llm.completions.remote(**asks[1] | {"n": 2}).result()
    assert llm.completions.remote(**asks[1]).result()["usage"]["prompt_tokens_details"] == {
        "cached_tokens": (again["usage"]["prompt_tokens"] - 1) // 16 * 16
    }


@embedded_only
def test_a_split_hybrid_gives_the_same_chats_and_reuses_their_prefixes(tmp_path):
    model = qwen3_5.MOE.write(tmp_path, shards=3)
    update_json(model / "tokenizer_config.json", chat_template=templates.DROPS_THINKING)
    llm, whole = split(model, 3).chat, serve.run(serve.model(model), name="whole").chat
    turn = [user("One"), {"role": "assistant", "content": "Yes"}]
    ask, cached = {"seed": 0, "n": 2, "max_tokens": 20, "logprobs": True}, []
    for messages in ([user("One")], [*turn, user("Two")], [*turn, user("Edit")], [user("New")]):
        ask["messages"] = [SYSTEM, *messages]
        found, expected = (each.remote(**ask).result() for each in (llm, whole))
        assert (found["choices"], found["usage"]) == (expected["choices"], expected["usage"])
        cached.append(found["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert 0 == cached[0] < cached[3] < cached[1] <= cached[2]


@embedded_only
def test_replies_are_unchanged_when_each_stage_is_killed_in_turn(published):
    model = published(qwen3_5.MOE)  # of whose stages only the last has KV pages and a draft head
    llm, whole, chance = split(model, 3).completions, LLM(model), random.Random(0)
    scheduler = replicas("llm")

    def begin():
        prompt = chance.choices(range(4, 400), k=chance.randint(1, 150))
        expected = whole.generate(prompt, SamplingParams(max_tokens=300, ignore_eos=True, seed=1))
        return llm.options(stream=True).remote(**LONG | {"prompt": prompt}), expected[0].outputs[0]

    def freeze(stage):
        """A stopped stage holds the work where it is."""
        os.kill(eventually(lambda: replicas(f"llm/stage-{stage}"))[0], signal.SIGSTOP)

    for stage in chance.sample(range(3), 3):
        decoding, first = begin()
        chunks = list(islice(decoding, chance.randint(1, 9)))
        freeze(stage)
        prefilling, second = begin()
        freeze(other := (stage + 1) % 3)
        kill(stage)
        eventually(lambda stage=stage: replicas(f"llm/stage-{stage}"))
        kill(other)  # the first recovery is waiting for it
        assert [text_of([*chunks, *decoding]), text_of(prefilling)] == [first.text, second.text]
        assert replicas("llm") == scheduler


def test_a_stream_outlives_a_stage_and_its_scheduler(tiny_model):
    llm = split(tiny_model)
    stream = llm.completions.options(stream=True).remote(**LONG)
    chunks = [next(stream)]
    kill(1)
    calm = llm.completions.remote(**LONG).result()
    os.kill(*replicas("llm"), signal.SIGKILL)
    assert text_of([*chunks, *stream]) == text_of([calm])
    assert text_of([llm.completions.remote(**LONG).result()]) == text_of([calm])


@embedded_only
def test_requests_get_a_503_that_names_the_layers_until_a_replacement_starts(tmp_path, port, http):
    model = write_checkpoint(tmp_path)
    llm = serve.run(
        serve.model(model, served_model_name="llm", stages=2, stage_timeout=0.5), port=port
    )
    calm = llm.completions.remote(**LONG).result()
    away = (model / "model.safetensors").rename(tmp_path / "away")
    kill(0)
    reply = http.post("/v1/completions", json=LONG)
    assert (reply.status_code, http.get("/health").status_code) == (503, 503)
    assert "layers 0 to 1 have had no stage for 0.5 s" in reply.json()["error"]["message"]
    away.rename(model / "model.safetensors")
    eventually(lambda: http.post("/v1/completions", json=LONG).is_success)
    assert text_of([llm.completions.remote(**LONG).result()]) == text_of([calm])


@embedded_only
def test_another_pipeline_takes_over_from_one_that_cannot_be_mended(tmp_path):
    model = write_checkpoint(tmp_path)
    llm = split(model, replicas=2)
    streams = [llm.completions.options(stream=True).remote(**LONG) for _ in range(6)]
    firsts = list(map(next, streams))
    (model / "model.safetensors").unlink()
    kill(1)
    later = [llm.completions.remote(**LONG) for _ in range(6)]
    texts = [text_of([first, *rest]) for first, rest in zip(firsts, streams, strict=True)]
    assert len({*texts, *(text_of([each.result()]) for each in later)}) == 1


@embedded_only
def test_an_update_keeps_an_unchanged_model_and_replaces_a_changed_one_whole(tiny_model):
    def pids():
        return {pid for name in ("llm", "llm/stage-0", "llm/stage-1") for pid in replicas(name)}

    split(tiny_model)
    before = pids()
    stream = split(tiny_model).completions.options(stream=True).remote(**LONG | {"max_tokens": 9})
    assert pids() == before
    changed = split(tiny_model, stage_timeout=9).completions.remote(**LONG | {"max_tokens": 9})
    assert (len(pids()), pids() & before) == (3, set())
    assert text_of(stream) == text_of([changed.result()])

    status = serve.status()["deployments"]
    assert [each.get("layers") for each in status] == [[0, 1], [2, 3], None]
    node = status[0]["replicas"][0]["node"]
    assert as_text(of_running(status)).splitlines() == [
        f"llm (on {node})",
        f"├─ llm/stage-0 (layers 0 to 1 on {node})",
        f"└─ llm/stage-1 (layers 2 to 3 on {node})",
    ]
    drawn = as_text(of_app(serve.model(tiny_model, served_model_name="other", stages=4)))
    assert drawn.endswith("└─ other/stage-3 (layers 3 to 3 on this machine)")


@embedded_only
def test_two_equal_models_of_one_app_keep_their_own_stages(tiny_model):
    @serve.deployment
    class Both:
        def __init__(self, *models):
            self.models = models

        def __call__(self):
            return {text_of([each.completions.remote(**LONG).result()]) for each in self.models}

    for _ in range(2):
        app = serve.run(Both.bind(*(serve.model(tiny_model, stages=2) for _ in range(2))))
    assert len(app.remote().result()) == 1
    layers = [each["layers"] for each in serve.status()["deployments"] if "layers" in each]
    assert layers == [[0, 1], [2, 3]] * 2


@embedded_only
def test_int8_in_stages_is_int8_whole(tmp_path):
    model = write_checkpoint(tmp_path, "qwen3", tie_word_embeddings=True)
    ask = {"prompt": "Hello", "max_tokens": 8, "seed": 0, "logprobs": 2}
    int8 = {"quantize": "int8", "kv_cache_dtype": "int8"}
    whole = serve.run(serve.model(model, **int8), name="whole")
    found, expected = (x.completions.remote(**ask) for x in (split(model, **int8), whole))
    assert found.result()["choices"] == expected.result()["choices"]


def test_a_draft_model_runs_beside_the_scheduler(tiny_model, tiny_embedder):
    whole = serve.run(serve.model(tiny_model, speculation="off"), name="whole")
    llm = split(tiny_model, draft_model=tiny_model, device=f"cpu:{min(os.sched_getaffinity(0))}")
    found, expected = (each.completions.remote(**LONG).result() for each in (llm, whole))
    assert found["choices"] == expected["choices"]
    with pytest.raises(ValueError, match=r"^draft_model .* is an embedder"):
        split(tiny_model, draft_model=tiny_embedder)


@embedded_only
def test_what_cannot_be_split_is_refused_with_the_sizes(tiny_model, tiny_embedder):
    with pytest.raises(ValueError, match=r"^stages must be at most 4, the layers of .*; got 5$"):
        split(tiny_model, 5)
    with pytest.raises(exceptions.OutOfMemoryError, match=r"take 4,096.\d+ GiB.*by node is \d"):
        split(tiny_model, kv_cache_memory="4TiB")
    with pytest.raises(ValueError, match="one for each stage, and there are 2"):
        split(tiny_model, device="cpu,cpu,cpu")
    with pytest.raises(ValueError, match="cores among"):
        split(tiny_model, device="cpu:9999")
    with pytest.raises(ValueError, match="cannot be autoscaled"):
        split(tiny_model, num_replicas="auto")
    assert split(tiny_embedder).embeddings.remote(input="a").result()["data"]
