"""The engine's thread, held at its turn so that no test depends on timing."""

import asyncio
import queue
import time

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from headway.backends.cpu.encoder import CpuEncoder
from headway.backends.encoding import ChunkedPass
from headway.device.turn import SoleTurn
from headway.exceptions import DeadlineExceeded, EngineError, InvalidRequest
from headway.urgency import PriorityClass, Urgency
from tests.tiny_encoders import sentences, write_encoder

BULK, URGENT = Urgency(10), Urgency(-10)
MANY = sentences(*[40] * 120)  # three batches
LONG = ["<s>" * 2100]  # for a causal embedder, two batches' worth


class HeldTurn(SoleTurn):
    """A device that another model holds, except for the turns that a test grants."""

    def __init__(self):
        super().__init__()
        self.taken = []
        self._events = queue.SimpleQueue()
        self._released = queue.SimpleQueue()

    def take(self, priority):
        grant = self._events.get()
        if grant is not None:
            self.taken.append(priority)
            self.pause_word[0] = min(self.pause_word[0], grant)
        return grant is not None

    def release(self):
        self._released.put(None)

    def wake(self):
        self._events.put(None)

    async def grant(self, turns=1, *, wanted_by=PriorityClass.BULK):
        """Returns once the turns have ended. `wanted_by` is the class of another process's work."""
        for _ in range(turns):
            self._events.put(wanted_by)
            await asyncio.to_thread(self._released.get)


@pytest.fixture
def turn():
    return HeldTurn()


@pytest.fixture
def batches(monkeypatch):
    """The number of sequences in each batch that has begun."""
    sizes, begin = [], CpuEncoder.begin

    def counted(self, tokens, segments, lengths, priority_class):
        sizes.append(len(lengths))
        return begin(self, tokens, segments, lengths, priority_class)

    monkeypatch.setattr(CpuEncoder, "begin", counted)
    return sizes


async def submit(encoder, texts, urgency):
    task = asyncio.create_task(encoder.encode(encoder.input_processor.texts(texts), urgency))
    await asyncio.sleep(0)
    return task


def test_calls_share_batches_and_each_gets_its_own_rows(
    tiny_embedder, open_encoder, encode, turn, batches
):
    async def main():
        encoder = open_encoder(tiny_embedder, turn=turn)
        calls = [await submit(encoder, texts, Urgency()) for texts in (MANY[:5], MANY[5:])]
        await turn.grant(3)
        return np.concatenate(await asyncio.gather(*calls))

    vectors = asyncio.run(main())
    assert batches == [48, 48, 24]
    np.testing.assert_array_equal(vectors[::-1], encode(tiny_embedder, MANY[::-1]))


def test_a_paused_batch_waits_for_urgent_work_and_then_resumes(
    tiny_embedder, open_encoder, encode, turn, batches
):
    async def main():
        encoder = open_encoder(tiny_embedder, turn=turn)
        bulk = await submit(encoder, MANY[:9], BULK)
        await turn.grant(wanted_by=PriorityClass.INTERACTIVE)
        urgent = await submit(encoder, MANY[:1], URGENT)
        await turn.grant()
        await urgent
        assert not bulk.done()
        await turn.grant()
        return await bulk

    vectors = asyncio.run(main())
    assert (turn.taken, batches) == ([10, -10, 10], [9, 1])
    np.testing.assert_array_equal(vectors, encode(tiny_embedder, MANY[:9]))


def test_an_urgent_call_pauses_the_batch_that_is_running(tiny_embedder, open_encoder, monkeypatch):
    runs, advance = [], ChunkedPass.advance

    async def main():
        encoder, loop = open_encoder(tiny_embedder), asyncio.get_running_loop()
        urgent = []

        def interrupted(work, pause):
            if not urgent:
                call = asyncio.run_coroutine_threadsafe(submit(encoder, MANY[:1], URGENT), loop)
                urgent.append(call.result())
            runs.append((len(work.chunks[0].batch.counts), advance(work, pause)))
            return runs[-1][1]

        monkeypatch.setattr(ChunkedPass, "advance", interrupted)
        await (await submit(encoder, MANY[:9], BULK))
        await urgent[0]

    asyncio.run(main())
    assert runs == [(9, False), (1, True), (9, True)]


def test_starved_work_runs_unpaused_in_the_turn_of_more_urgent_work(
    tiny_embedder, open_encoder, turn
):
    async def main():
        encoder = open_encoder(tiny_embedder, turn=turn, starvation_seconds=0)
        bulk = await submit(encoder, MANY[:1], BULK)
        urgent = await submit(encoder, MANY, URGENT)
        await turn.grant(wanted_by=PriorityClass.INTERACTIVE)
        await bulk
        return urgent.done()

    assert not asyncio.run(main())
    assert turn.taken == [-10]


def test_a_long_text_takes_many_turns_and_urgent_texts_go_between(
    tiny_causal_embedder, open_encoder, encode, turn
):
    async def main():
        encoder = open_encoder(tiny_causal_embedder, turn=turn)
        bulk = await submit(encoder, LONG, BULK)
        await turn.grant()
        urgent = await submit(encoder, MANY[:3], URGENT)
        await turn.grant()
        await urgent
        await turn.grant()
        return await bulk

    np.testing.assert_array_equal(asyncio.run(main()), encode(tiny_causal_embedder, LONG))
    assert turn.taken == [10, -10, 10]


def test_a_long_starved_text_gets_only_its_share(tiny_causal_embedder, open_encoder, turn):
    async def main():
        encoder = open_encoder(tiny_causal_embedder, turn=turn, starvation_seconds=0)
        bulk = await submit(encoder, LONG, BULK)
        urgent = await submit(encoder, MANY[:1], URGENT)
        await turn.grant(2)
        await asyncio.wait_for(urgent, 60)
        return bulk.done()

    assert not asyncio.run(main())


def test_cancelling_a_long_text_stops_it_part_way(
    tiny_causal_embedder, open_encoder, turn, monkeypatch
):
    ended, advance = [], ChunkedPass.advance

    def recorded(work, pause):
        ended.append(advance(work, pause))
        return ended[-1]

    async def main():
        encoder = open_encoder(tiny_causal_embedder, turn=turn)
        dropped = await submit(encoder, LONG, BULK)
        await turn.grant()
        dropped.cancel()
        await asyncio.wait([dropped])
        later = await submit(encoder, MANY[:1], BULK)
        await turn.grant()
        await later

    monkeypatch.setattr(ChunkedPass, "advance", recorded)
    asyncio.run(main())
    assert ended == [False, True]


def test_cancelling_a_call_drops_the_rest_of_it(tiny_embedder, open_encoder, turn, batches):
    async def main():
        encoder = open_encoder(tiny_embedder, turn=turn)
        dropped = await submit(encoder, MANY, BULK)
        await turn.grant()
        dropped.cancel()
        await asyncio.wait([dropped])
        later = await submit(encoder, MANY[:2], BULK)
        await turn.grant()
        await later

    asyncio.run(main())
    assert batches == [48, 2]


@pytest.mark.parametrize("seconds", [-1, 0.01])
def test_a_deadline_ends_a_call_that_waits_for_the_device(
    tiny_embedder, open_encoder, turn, batches, seconds
):
    async def main():
        encoder = open_encoder(tiny_embedder, turn=turn)
        late = await submit(encoder, MANY, Urgency(deadline=time.monotonic() + seconds))
        with pytest.raises(DeadlineExceeded):
            await late
        later = await submit(encoder, MANY[:2], Urgency())
        await turn.grant()
        await later

    asyncio.run(main())
    assert batches == [2]


def test_closing_fails_waiting_and_later_calls(tiny_embedder, open_encoder, turn):
    async def main():
        encoder = open_encoder(tiny_embedder, turn=turn)
        waiting = await submit(encoder, MANY, BULK)
        encoder.close()
        assert not encoder.healthy
        for call in (waiting, await submit(encoder, MANY, BULK)):
            with pytest.raises(EngineError, match="shut down"):
                await call

    asyncio.run(main())


def test_a_crash_fails_its_calls_and_gives_the_turn_back(
    tiny_embedder, open_encoder, turn, monkeypatch
):
    async def main():
        encoder = open_encoder(tiny_embedder, turn=turn)
        monkeypatch.setattr(ChunkedPass, "advance", lambda work, pause: 1 / 0)
        call = await submit(encoder, MANY, BULK)
        await turn.grant()
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            await call
        assert not encoder.healthy

    asyncio.run(main())


def test_nan_fails_only_the_call_that_met_it(tmp_path, open_encoder, turn):
    path = write_encoder(tmp_path) / "model.safetensors"
    tensors = {name: tensor.copy() for name, tensor in load_file(path).items()}
    tensors["embeddings.position_embeddings.weight"][30] = np.nan
    save_file(tensors, path)

    async def main():
        encoder = open_encoder(tmp_path, turn=turn)
        long, short = [await submit(encoder, sentences(n), BULK) for n in (40, 5)]
        await turn.grant()
        with pytest.raises(EngineError, match="NaN"):
            await long
        return await short

    assert np.isfinite(asyncio.run(main())).all()


def test_inputs_made_for_a_longer_limit_are_refused(tiny_embedder, open_encoder):
    inputs = open_encoder(tiny_embedder).input_processor.texts(MANY[:1])
    with pytest.raises(InvalidRequest, match="at most 16 tokens"):
        asyncio.run(open_encoder(tiny_embedder, max_model_len=16).encode(inputs, BULK))


def test_no_texts_give_no_rows(tiny_embedder, encode):
    assert encode(tiny_embedder, []).shape == (0, 64)
