"""Which snapshots stay once their requests have ended."""

import pytest

from headway.scheduling.tokens.conversations import LONG_PROMPT_PAGES, RECENT_FIRST_TURNS
from headway.scheduling.tokens.pages import MAX_EXPENDABLE_SNAPSHOTS
from headway.scheduling.tokens.sequence import ReuseHints
from tests.scheduling.tokens.simulation import PAGE, Simulation
from tests.scheduling.tokens.test_bounded_state import finish

SYSTEM = [*range(100)]


def simulation(num_state_slots=200):
    return Simulation(16, 20_000, capacity={"num_state_slots": num_state_slots}, checked=False)


def touched(sim):
    return sim.scheduler.cache.slots.pool._untouched


class Chat:
    """Its template may rewrite the end of a prompt and the reply, as when it drops thinking."""

    def __init__(self, sim, word, keeps_reply=True, **urgency):
        self.sim, self.word, self.keeps_reply, self.urgency = sim, word, keeps_reply, urgency
        self.history, self.reusable, self.starts = SYSTEM, 0, []

    def speak(self):
        """Returns whether the turn reused all that it could of the last."""
        self.starts.append(len(self.history))
        prompt = [*self.history, *[self.word] * 90]
        hints = ReuseHints(len(SYSTEM), len(self.history), len(prompt) - 6, self.keeps_reply)
        turn = self.sim.add(prompt, max_tokens=30, hints=hints, **self.urgency)
        tokens, reusable = turn.tokens, self.reusable
        self.sim.run()
        self.history = tokens if self.keeps_reply else [*prompt[:-6], 7, 7, 7]
        self.reusable = len(tokens) - 1 if self.keeps_reply else hints.next_turn
        return turn.cached_tokens >= reusable // PAGE * PAGE


@pytest.mark.parametrize("keeps_reply", [True, False])
def test_a_long_chat_touches_few_slots_and_can_be_edited_anywhere(keeps_reply):
    chat = Chat(sim := simulation(), 500, keeps_reply)
    assert all(chat.speak() for _ in range(40))
    assert touched(sim) <= 16 + MAX_EXPENDABLE_SNAPSHOTS
    for start in reversed(chat.starts):
        edit = finish(sim, [*chat.history[:start], 999], hints=ReuseHints(len(SYSTEM), start))
        assert start - edit.cached_tokens <= len(chat.history) - start + PAGE
    assert edit.cached_tokens == len(SYSTEM)


def test_a_growing_job_touches_new_slots_so_that_a_chat_beside_it_need_not():
    def touched_by_turns(bulk_per_turn):
        chat, total = Chat(sim := simulation(), 500), 0
        for _ in range(6):
            job = [sim.add(50, max_tokens=1000, priority=10) for _ in range(bulk_per_turn)]
            while any(sequence.remaining > 1 for sequence in job):
                sim.step()
            prompt = [*chat.history, *[chat.word] * 90]
            before, turn = touched(sim), sim.add(prompt, max_tokens=1)
            while turn.id not in sim.scheduler.finished:
                sim.step()
            chat.history, total = prompt, total + touched(sim) - before
        return total

    assert touched_by_turns(2) < touched_by_turns(0)


@pytest.mark.parametrize(("length", "kept"), [(3 * PAGE, 0), (200, RECENT_FIRST_TURNS + 2)])
def test_one_off_prompts_hold_few_snapshots(length, kept):
    sim = simulation()
    for _ in range(100):
        finish(sim, length, max_tokens=PAGE)
    assert touched(sim) <= kept + MAX_EXPENDABLE_SNAPSHOTS + 5


def test_a_batch_of_short_prompts_takes_little_more_than_its_running_state():
    sim = simulation()
    for _ in range(48):
        sim.add(2 * PAGE, max_tokens=2 * PAGE)
    sim.run()
    assert touched(sim) <= 2 * 16 + MAX_EXPENDABLE_SNAPSHOTS + 1


@pytest.mark.parametrize(
    ("length", "urgency", "is_kept"),
    [
        (50, {}, False),
        (50, {"tenant": "other"}, True),
        (50, {"priority": 10}, True),
        (LONG_PROMPT_PAGES * PAGE + 1, {}, True),
    ],
)
def test_one_off_prompts_displace_only_their_own_kinds_short_first_turns(length, urgency, is_kept):
    finish(sim := simulation(), range(length), **urgency)
    for _ in range(50):
        finish(sim, 50)
    assert (sim.add([*range(length), 7], **urgency).cached_tokens > length - PAGE) is is_kept


def test_one_off_prompts_leave_a_system_prompt_that_has_been_reused():
    sim = simulation()
    for word in (500, 501):
        Chat(sim, word).speak()
    for _ in range(50):
        finish(sim, 50)
    assert sim.add([*SYSTEM, 999]).cached_tokens == len(SYSTEM)


@pytest.mark.parametrize(("count", "first_hit"), [(RECENT_FIRST_TURNS, 1), (30, 2)])
def test_chats_that_take_turns_all_reuse_their_last_turn(count, first_hit):
    sim = simulation()
    chats = [Chat(sim, 500 + number, keeps_reply=False) for number in range(count)]
    rounds = [[chat.speak() for chat in chats] for _ in range(4)]
    assert all(map(all, rounds[first_hit:]))


def test_interactive_chats_that_are_over_leave_room_for_normal_ones_but_not_for_bulk_work():
    sim = simulation(40)
    interactive = [Chat(sim, 500 + number, priority=-10) for number in range(20)]
    for chat in interactive:
        chat.speak(), chat.speak()
    for _ in range(50):
        finish(sim, 50, priority=10)
    assert sim.scheduler.cache.slots.pool.available_to(0) == 20
    assert all(chat.speak() for chat in interactive[-5:])

    normal = [Chat(sim, 600 + number) for number in range(3)]
    assert all(chat.speak() for _ in range(4) for chat in normal)
    assert interactive[-1].speak()
