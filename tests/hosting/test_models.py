"""Models through their handles."""

import asyncio
import os
import signal
from itertools import islice

import pytest

import headway
from headway import exceptions, serve
from tests.deployments.conftest import replicas
from tests.runtime.conftest import eventually
from tests.tiny import write_checkpoint

pytestmark = pytest.mark.usefixtures("runtime")

HELLO = [{"role": "user", "content": "Hello"}]
LONG = {"prompt": "Hello", "max_tokens": 400, "ignore_eos": True}


def test_an_app_calls_each_kind_of_model(tiny_model, tiny_embedder, tiny_reranker):
    @serve.deployment
    class App:
        def __init__(self, embedder, reranker, llm):
            self.embedder, self.reranker, self.llm = embedder, reranker, llm

        async def __call__(self):
            ask = {"messages": HELLO, "max_tokens": 5, "temperature": 0}
            chunks = [chunk async for chunk in self.llm.chat.options(stream=True).remote(**ask)]
            return chunks, *await asyncio.gather(
                self.llm.chat.remote(**ask),
                self.llm.tokenize.remote({"prompt": "Hello"}),
                self.embedder.embeddings.remote(input=("a", "b")),
                self.reranker.rerank.remote(query="a", documents=["b", "c", "d"], top_n=2),
            )

    models = map(serve.model, (tiny_embedder, tiny_reranker, tiny_model))
    chunks, whole, tokens, vectors, ranks = serve.run(App.bind(*models)).remote().result()
    streamed = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)
    assert (streamed, whole["model"]) == (
        whole["choices"][0]["message"]["content"],
        str(tiny_model),
    )
    assert (len(vectors["data"]), len(ranks["results"])) == (2, 2)
    assert tokens["count"] == len(tokens["tokens"]) > 0


def test_a_handle_takes_half_an_emoji_and_raises_a_long_prompts_sizes(tiny_model):
    llm = serve.run(serve.model(tiny_model))
    half, replaced = (llm.tokenize.remote(prompt=text).result() for text in ("a\ud83c", "a\ufffd"))
    assert half == replaced
    with pytest.raises(exceptions.ContextLengthExceeded) as raised:
        llm.completions.remote(prompt=[[5], [5] * 3000]).result()
    error = raised.value
    assert (error.field, error.prompt_tokens, error.max_model_len) == ("prompt[1]", 3000, 2048)


def test_a_handle_fills_in_the_middle(tiny_coder):
    llm = serve.run(serve.model(tiny_coder))
    ask = {"input_prefix": "the", "input_suffix": "tide", "n_predict": 5, "seed": 0}
    chunks = list(llm.infill.options(stream=True).remote(ask))
    first, _ = llm.infill.remote(ask, n_cmpl=2).result()
    assert "".join(chunk["content"] for chunk in chunks) == first["content"] != ""


def test_a_wrong_model_or_call_names_its_cause(tiny_embedder, tmp_path):
    with pytest.raises(exceptions.CheckpointError, match=r"^cannot load.*no such folder"):
        serve.run(serve.model(tmp_path / "missing"))
    with pytest.raises(ValueError, match="dtype is not an option"):
        serve.model(tiny_embedder, dtype="half")
    embedder = serve.run(serve.model(tiny_embedder))
    with pytest.raises(ValueError, match="has no chat; use embeddings"):
        embedder.chat.remote(messages=HELLO).result()
    with pytest.raises(ValueError, match="input is required"):
        embedder.embeddings.remote().result()


def test_a_stream_goes_on_with_the_same_text_when_its_replica_is_killed(tiny_model):
    llm = serve.run(serve.model(tiny_model, served_model_name="llm"))
    ask = LONG | {"n": 2, "seed": 3, "logprobs": 1, "stream_options": {"include_usage": True}}

    def by_choice(chunks):
        *steps, last = chunks
        assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
        return sorted((step["choices"][0] for step in steps), key=lambda c: c["index"]), last[
            "usage"
        ]

    # A stream runs at most 64 messages ahead of its reader, though a message may hold many steps.
    calm = by_choice(list(llm.completions.options(stream=True).remote(**ask | {"prompt": "Hello"})))
    stream, chunks = llm.completions.options(stream=True).remote(**ask), []
    for _ in range(2):
        chunks += islice(stream, 10)
        os.kill(pid := eventually(lambda: replicas("llm"))[0], signal.SIGKILL)
        eventually(lambda pid=pid: pid not in replicas("llm"))
    assert by_choice([*chunks, *stream]) == calm


def test_killing_replicas_under_load_fails_no_request(tiny_model, tiny_embedder):
    llm = serve.run(serve.model(tiny_model, served_model_name="llm", replicas=2), name="a")
    embedder = serve.run(serve.model(tiny_embedder, served_model_name="embedder"), name="b")
    texts = [llm.completions.remote(**LONG, seed=0) for _ in range(20)]
    vectors = [embedder.embeddings.remote(input=["high tide " * 20] * 50) for _ in range(40)]
    vectors[0].result()
    for pid in (replicas("llm")[0], *replicas("embedder")):
        os.kill(pid, signal.SIGKILL)
    assert len({each.result()["choices"][0]["text"] for each in texts}) == 1
    assert all(each.result() == vectors[0].result() for each in vectors)


def test_a_bulk_request_that_urgent_work_waits_for_gets_its_priority_in_the_engine(tmp_path):
    model = write_checkpoint(tmp_path, max_position_embeddings=2**16)
    llm = serve.run(serve.model(model, max_num_seqs=1, starvation_seconds=1e6))
    endless = llm.completions.options(stream=True).remote(**LONG | {"max_tokens": 60_000, "n": 64})
    next(endless)
    bulk = llm.completions.options(priority="bulk").remote(prompt="Hello", max_tokens=2)
    with pytest.raises(TimeoutError):
        bulk.result(timeout_s=0.2)
    with headway.urgency("interactive"):
        assert bulk.result()["usage"]["completion_tokens"] > 0


def test_a_bulk_model_waits_while_a_better_deployment_has_the_device(tiny_embedder, gate):
    hog = serve.run(serve.deployment(lambda: gate.wait(), device="cpu").bind(), name="hog")
    embedder = serve.run(serve.model(tiny_embedder)).embeddings
    held = hog.remote()
    gate.waiters()
    waiting = embedder.options(priority="bulk").remote(input="a")
    with pytest.raises(TimeoutError):
        waiting.result(timeout_s=0.3)
    os.kill(*gate.waiters(), signal.SIGKILL)  # a turn ends with its holder
    assert len(waiting.result()["data"]) == 1
    with pytest.raises(exceptions.ReplicaDiedError):
        held.result()


def test_a_deployment_gives_up_its_turn_while_it_waits(tiny_embedder):
    @serve.deployment(device="cpu")
    class User:
        def __init__(self, embedder):
            self.embed = embedder.embeddings

        def blocking(self):
            return len(self.embed.remote(input="a").result()["data"])

        async def awaiting(self):
            return len((await self.embed.remote(input="a"))["data"])

    user = serve.run(User.bind(serve.model(tiny_embedder)))
    calls = [method.remote() for method in (user.blocking, user.awaiting) * 5]
    assert [each.result() for each in calls] == [1] * 10


def test_a_chat_returns_to_the_replica_that_has_its_earlier_turns(tiny_model, port, http):
    llm = serve.run(serve.model(tiny_model, num_replicas=2), port=port)
    usage = {"stream_options": {"include_usage": True}}

    def streamed(body):
        return list(llm.chat.options(stream=True).remote(body, **usage))[-1]

    def posted(body):
        return http.post("/v1/chat/completions", json=body).json()

    for name, ask in enumerate([lambda body: llm.chat.remote(**body).result(), streamed, posted]):
        messages = [{"role": "user", "content": f"{name} asks about the tide. " * 8}]
        first = ask({"messages": messages, "max_tokens": 1})["usage"]
        messages += [{"role": "assistant", "content": "Yes."}, *HELLO]
        second = ask({"messages": messages, "max_tokens": 1})["usage"]
        assert second["prompt_tokens_details"]["cached_tokens"] > first["prompt_tokens"] / 2


def test_a_handle_speaks_responses_and_messages(tiny_model):
    llm = serve.run(serve.model(tiny_model))
    ask = {"messages": HELLO, "max_tokens": 5, "temperature": 0}
    (block,) = llm.messages.remote(ask).result()["content"]
    events = list(llm.messages.options(stream=True).remote(ask))
    response = llm.responses.remote(input="Hello", max_output_tokens=5, temperature=0).result()

    assert "".join(each.get("delta", {}).get("text", "") for each in events) == block["text"]
    assert response["output"][0]["content"][0]["text"] == block["text"]
    assert llm.count_tokens.remote(ask).result() == {
        "input_tokens": response["usage"]["input_tokens"]
    }
