"""What the n-gram drafter guesses, and what that costs."""

import random
from types import SimpleNamespace

import pytest

from headway.engine.speculation.ngrams import INDEXED_AT_ONCE, NgramDrafter
from headway.scheduling.tokens.sequence import Sequence
from headway.urgency import Urgency

END = 0
REQUEST = SimpleNamespace(stop_token_ids={END})
PASSAGE = list(range(100, 160))


def replying(prompt, reply):
    """The draft after each token of the reply."""
    drafter, sequence = NgramDrafter(), Sequence("", list(prompt), Urgency())
    for token in reply:
        sequence.tokens.append(token)
        yield drafter.propose(REQUEST, sequence, 4)


def last_draft(prompt, reply):
    *_, draft = replying(prompt, reply)
    return draft


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        pytest.param([1, 2, 3, 4, 5, 6, 7], [1, 2], [3, 4, 5, 6], id="from the prompt"),
        pytest.param([9], [1, 2, 3, 4, 5, 6, 1], [2, 3, 4, 5], id="from the reply"),
        pytest.param([9], [1, 2, 1], [2, 1, 2, 1], id="a loop"),
        pytest.param([1, 2, 3, 4, 5, 6, 8, 2, 9], [8, 7, 1, 2], [3, 4, 5, 6], id="longest match"),
        pytest.param([1, 2, 3, END, 5, 6], [1], [2, 3], id="to the end of a message"),
    ],
)
def test_it_copies_what_followed(prompt, reply, expected):
    assert last_draft(prompt, reply).tokens == expected


def test_a_longer_match_is_more_confident():
    drafts = list(replying(PASSAGE, PASSAGE[:40]))
    firsts = [draft.confidences[0] for draft in drafts]
    assert firsts == sorted(firsts)
    assert firsts[0] < 0.2 < 0.95 < firsts[-1]
    assert drafts[0].confidences == firsts[:4]


def test_it_stays_with_its_source_through_a_phrase_that_recurs():
    phrase = list(range(1, 13))
    prompt = [*PASSAGE[:10], *phrase, *PASSAGE[10:20], *phrase, *PASSAGE[20:]]
    assert last_draft(prompt, prompt[:22]).tokens == PASSAGE[10:14]


@pytest.mark.parametrize("written", [[], [50], [50, 51, 52]], ids=["deleted", "replaced", "longer"])
def test_it_rejoins_its_source_at_the_first_token_after_an_edit(written):
    """That token is a common one, whose latest occurrence is elsewhere."""
    prompt = [*PASSAGE[:10], 40, 1, *PASSAGE[10:40], 1, *PASSAGE[40:]]
    assert last_draft(prompt, [*PASSAGE[:10], *written, 1]).tokens == PASSAGE[10:14]


@pytest.mark.parametrize("name", [[50], [50, 51, 52], [40], [40, 41, 42]])
def test_a_name_that_has_been_changed_once_is_changed_again(name):
    def text(name):
        return [*PASSAGE[:10], *name, *PASSAGE[10:20], *name, *PASSAGE[20:]]

    reply = text(name)[:36]
    drafts = list(replying(text([40, 41]), reply))
    for at in range(16, 32):
        assert drafts[at - 1].tokens == reply[at : at + 4]


def test_a_change_that_is_not_made_again_is_forgotten():
    def text(first):
        return [*PASSAGE[:10], first, *PASSAGE[10:20], 3, *PASSAGE[20:30], 3, *PASSAGE[30:]]

    assert last_draft(text(3), text(5)[:31]).tokens == [PASSAGE[29], 3, *PASSAGE[30:32]]


def test_any_text_gets_drafts_of_its_own_tokens():
    """Copies of recent tokens with small edits, so that sources overlap their copies."""
    rng = random.Random(0)
    for _ in range(60):
        reply = rng.choices(range(1, 5), k=4)
        while len(reply) < 120:
            reply += reply[-rng.randint(1, 14) :][: rng.randint(1, 12)]
            reply += rng.choices(range(1, 5), k=rng.randint(0, 1))
        for draft in filter(None, replying([1], reply)):
            assert len(draft.tokens) == len(draft.confidences) == 4
            assert set(draft.tokens) <= set(reply) | {1}


def test_one_request_never_sees_anothers_tokens():
    drafter = NgramDrafter()
    assert drafter.propose(REQUEST, Sequence("", [*PASSAGE, 100], Urgency()), 4)
    assert not drafter.propose(REQUEST, Sequence("", [7, 100], Urgency()), 4)


class CountingList(list):
    reads = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.reads += len(found) if isinstance(index, slice) else 1
        return found


def test_a_long_context_is_indexed_in_bounded_parts_and_then_costs_nothing():
    """The reply is long enough for the index to outgrow its table."""
    rng = random.Random(0)
    tokens = CountingList([*PASSAGE, *rng.choices(range(1000, 50_000), k=21_000)])
    drafter, sequence, reads = NgramDrafter(), Sequence("", tokens, Urgency()), []
    for count in [1] * 20 + [1000] * 25 + [1] * 20:
        tokens += rng.choices(range(1000, 50_000), k=count)
        tokens.reads = 0
        drafter.propose(REQUEST, sequence, 4)
        reads.append(tokens.reads)
    assert max(reads) < INDEXED_AT_ONCE + 100
    assert max(reads[10:20] + reads[-5:]) < 100
    tokens += PASSAGE[:5]
    assert drafter.propose(REQUEST, sequence, 4).tokens == PASSAGE[5:9]
