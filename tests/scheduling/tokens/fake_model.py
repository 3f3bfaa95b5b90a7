"""A model whose every output is a hash of all the state that it read, in a real engine.

The backend keeps that state by page and slot, and trusts its tables as a kernel does. So state that
is stale, freed, another sequence's or advanced twice changes the output.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain

import numpy as np

from headway.backends.interface import SequenceOutput
from headway.backends.sampling import TokenLogprobs
from headway.device.turn import SoleTurn
from headway.engine.core import EngineCore
from headway.engine.pipeline import Stage, StepInput, StepOutput
from headway.scheduling.tokens.scheduler import TokenScheduler
from headway.scheduling.tokens.steps import NO_STEPS
from tests.scheduling.tokens.simulation import PAGE, calibrated

VOCAB = 4
POISON = VOCAB
"""A token that is never sampled. From its row on, the output is not finite."""


class Letters:
    """A tokenizer."""

    num_tokens = POISON + 1
    special_tokens = frozenset()
    strips_leading_space = False

    def token_bytes(self, token):
        return b"abcd"[token : token + 1]


def sample(hidden, sampling, history):
    """A token, and in place of its logprob the whole hash, which no mistake would match."""
    found = hash((hidden, sampling.seed, *(history if sampling.adjusts_logits else [len(history)])))
    return TokenLogprobs(found % VOCAB, found, ())


def first_visible(kind, position, window):
    return max(0, position - window + 1) if kind == "window" else 0


def run_alone(layers, window, request):
    """The request's tokens with their logprobs, from a model that has no cache."""
    inputs, states = defaultdict(list), defaultdict(int)
    tokens, found = list(request.prompt), []
    for position, hidden in enumerate(tokens):
        for layer, kind in enumerate(layers):
            inputs[layer].append(hidden)
            if kind == "slots":
                hidden = states[layer] = hash((states[layer], hidden))
            else:
                hidden = hash(tuple(inputs[layer][first_visible(kind, position, window) :]))
        if position == len(tokens) - 1:
            found.append(sample(hidden, request.sampling, tokens))
            text = "".join("abcd"[each.token] for each in found)
            if (
                len(found) == request.max_tokens
                or found[-1].token in request.stop_token_ids
                or text.endswith(request.stop)
            ):
                return found
            tokens.append(found[-1].token)
    raise AssertionError("the prompt is empty")


class FakeBackend:
    def __init__(self, layers, window):
        self.layers, self.window = layers, window
        self.memory = defaultdict(int)
        self.layers_until_pause = None

    def begin(self, batch):
        hidden = batch.tokens.astype(np.int64) if batch.hidden is None else batch.hidden.copy()
        return FakePass(self, replace(batch, hidden=hidden))


class FakePass:
    def __init__(self, backend, batch):
        self.backend, self.batch, self.done = backend, batch, 0

    def advance(self, pause):
        layers = self.backend.layers[self.done :]
        for kind in layers[: self.backend.layers_until_pause if pause else None]:
            for index, rows in enumerate(self._rows()):
                (self._recur if kind == "slots" else self._attend)(kind, index, rows)
            self.done += 1
        return self.done == len(self.backend.layers)

    def keep(self, sequences):
        self.batch = self.batch.only(sequences)

    def activations(self):
        return self.batch.hidden

    def results(self):
        outputs = []
        for rows, requests in zip(self._rows(), self.batch.samples, strict=True):
            outputs.append(output := SequenceOutput())
            for row, request in zip(rows[len(rows) - len(requests) :], requests, strict=True):
                if self.batch.tokens[row] == POISON:
                    output.finite = False
                    break
                found = sample(int(self.batch.hidden[row]), request.sampling, request.history)
                output.tokens.append(found.token)
                output.logprobs.append(found)
        return outputs

    def _rows(self):
        counts = self.batch.counts.tolist()
        ends = np.cumsum(counts).tolist()
        return [range(end - count, end) for end, count in zip(ends, counts, strict=True)]

    def _attend(self, kind, index, rows):
        batch, memory = self.batch, self.backend.memory
        pages = (batch.window_pages if kind == "window" else batch.pages)[index].tolist()
        start = int(batch.starts[index])
        cells = [(self.done, pages[at // PAGE], at % PAGE) for at in range(start + len(rows))]
        memory.update(zip(cells[start:], batch.hidden[rows].tolist(), strict=True))
        seen = [memory[cell] for cell in cells]
        for position, row in enumerate(rows, start):
            first = first_visible(kind, position, self.backend.window)
            batch.hidden[row] = hash(tuple(seen[first : position + 1]))

    def _recur(self, kind, index, rows):
        batch, memory = self.batch, self.backend.memory
        state = memory[self.done, int(batch.read_slots[index])] if batch.starts[index] else 0
        for row in rows:
            batch.hidden[row] = state = hash((state, int(batch.hidden[row])))
            if (slot := int(batch.write_slots[row])) >= 0:
                memory[self.done, slot] = state


class FakePipeline:
    """Real stages, which hear of dropped rows as late as those of a split model may."""

    is_remote = False

    def __init__(self, capacity, backends, depth):
        self.capacity, self.depth = capacity, depth
        self.pause_word = np.zeros(1, np.int32)
        self.stages = [
            Stage(backend, SoleTurn(), is_last=backend is backends[-1]) for backend in backends
        ]
        self.next_stage, self.layers_until_pause, self.is_lost = 0, None, False
        self.on_batch = lambda batch: None
        self._heard = [(0, NO_STEPS)] * len(backends)

    def start(self, new_steps, active_steps):
        for step in new_steps:
            self.on_batch(step.batch)
        serial, last = self._heard[0]
        for index in range(len(self.stages) if active_steps.best_class != last.best_class else 1):
            self._deliver(index, [] if index else new_steps, (serial + 1, active_steps))

    def run(self):
        count = len(self.stages)
        for index in ((self.next_stage + turn) % count for turn in range(count)):
            if (stage := self.stages[index]).can_advance:
                stage.backend.layers_until_pause = self.layers_until_pause
                ended = stage.advance()
                if isinstance(ended, StepInput):
                    self._deliver(index + 1, [ended], self._heard[index])
                if isinstance(ended, StepOutput):  # so that no run depends on the clock
                    return [ended._replace(seconds=0.01)]
                break
        return []

    def wake(self):
        pass

    def poll_state_loss(self):
        was_lost, self.is_lost = self.is_lost, False
        if was_lost:
            self.stages[-1].backend.memory.clear()
            self.stages[-1].receive([], NO_STEPS)
        return was_lost

    def _deliver(self, index, steps, heard):
        self._heard[index] = max(self._heard[index], heard, key=lambda each: each[0])
        self.stages[index].receive(steps, self._heard[index][1])


class FakeEngine:
    """An `EngineCore` on a `FakePipeline`, whose pools are checked around every step."""

    def __init__(self, capacity, policy, backends, depth=1, tokenizer=None, cost=None):
        self.pipeline = FakePipeline(capacity, backends, depth)
        self.pipeline.on_batch = self._check_batch
        self.scheduler = TokenScheduler(capacity, policy, cost or calibrated())
        self.core = EngineCore(self.pipeline, self.scheduler, tokenizer or Letters())
        self.deltas = defaultdict(list)
        self.batches = []

    def step(self, layers_until_pause=None, stage=0):
        self.pipeline.layers_until_pause, self.pipeline.next_stage = layers_until_pause, stage
        for delta in self.core.step():
            self.deltas[delta.request_id].append(delta)
        self._check_pools()

    def run(self, limit=5000):
        for _ in range(limit):
            if not self.core.has_work:
                return
            self.step()
        raise AssertionError("the requests did not end")

    def _check_pools(self):
        """Every hold in a pool is that of a live sequence."""
        cache = self.scheduler.cache
        live = [*self.scheduler.running.values(), *self.scheduler.waiting.values()]
        holds = [Counter(page for sequence in live for page in sequence.pages)]
        for manager in cache.bounded:
            pins = [pages for s in live for pages in manager._pins.get(s, {}).values()]
            holds.append(Counter(chain(*map(manager.held, live), *pins)))
            assert manager.tables.keys() <= set(live)
        if cache.slots:
            holds[-1].update(chain(*(inner.values() for inner in cache.slots._inner.values())))
            assert {*cache.slots._inner, *cache.slots._passed} <= set(live)
        for pool, held in zip(cache.pools, holds, strict=True):
            assert all(0 <= p < pool.size and pool.holders(p) == n for p, n in held.items())
            assert pool.unheld == pool.size - len(held)
        if cache.windows:
            most = self.pipeline.capacity.window_pages_per_sequence
            assert all(len(cache.windows.held(sequence)) <= most for sequence in live)

    def _check_batch(self, batch):
        """A step reads only what is held, and writes only what is private and not yet cached."""
        self.batches.append(batch)
        cache, capacity = self.scheduler.cache, self.pipeline.capacity
        assert len(batch.tokens) <= capacity.max_step_rows
        if any(len(samples) > 1 for samples in batch.samples):
            assert sum(map(len, batch.samples)) <= capacity.max_step_samples

        def check(pool, read, written):
            assert all(pool.holders(page) for page in read)
            assert all(pool.holders(page) == 1 and not pool.is_cached(page) for page in written)
            assert len({*written}.difference(read)) == len(written)

        size = capacity.page_size
        for index, (start, count) in enumerate(zip(batch.starts, batch.counts, strict=True)):
            first, end = start // size, -(-(start + count) // size)
            check(cache.pool, batch.pages[index, :first], batch.pages[index, first:end])
            if cache.windows:
                pages, oldest = batch.window_pages[index], max(0, start - capacity.window + 1)
                check(cache.windows.pool, pages[oldest // size : first], pages[first:end])
        if cache.slots:
            check(cache.slots.pool, batch.read_slots, batch.write_slots[batch.write_slots >= 0])
