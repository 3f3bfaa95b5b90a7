"""Follows conversations from turn to turn, to tell which snapshots are no longer worth keeping.

Requests name no conversation. A prompt is a *next turn* if it holds all of an earlier prompt, or
as much as that prompt's hints foretold. Any other is a *first turn*, and most of those are one-off.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from headway.scheduling.tokens.pages import PagePool
from headway.scheduling.tokens.resume_points import MIN_SAVED_PAGES, ResumePoints
from headway.scheduling.tokens.sequence import Sequence
from headway.urgency import PriorityClass

TURNS_KEPT = 4096
WHOLE_FIRST_TURNS = 2
"""This many of a tenant's latest first turns in each class keep all their snapshots."""
RECENT_FIRST_TURNS = 16
"""This many keep those that a next turn or a new chat needs most."""
LONG_PROMPT_PAGES = 128
"""An older one keeps those that save this many pages, which take about as much memory."""


@dataclass(slots=True)
class _Turn:
    """The boundaries at which an ended sequence left snapshots."""

    own: set[int]
    """Those that serve no other conversation."""
    edits: set[int]
    """Where its user's last message starts, and some of the earlier ones."""
    page_hashes: dict[int, bytes]
    """Of them all."""


@dataclass(slots=True, eq=False)
class _FirstTurn:
    """The page hashes of its snapshots, for as long as no other prompt has used them."""

    owner: tuple[str, PriorityClass]
    main: set[bytes]
    others: set[bytes]


class Conversations:
    """It only ever makes snapshots expendable, so a wrong guess costs time and changes no reply."""

    def __init__(self, snapshots: PagePool, page_size: int) -> None:
        self._snapshots = snapshots
        self._page_size = page_size
        self._turns = OrderedDict[bytes, _Turn]()
        """By the hash of each page at which a next turn may resume. A turn outlasts its snapshots,
        or a chat that had lost them once would never be recognised again."""
        self._first_turns = deque[_FirstTurn](maxlen=snapshots.size)

    def begin_turn(self, sequence: Sequence, points: ResumePoints) -> None:
        """The sequence has resumed at `computed`, and matches cached pages up to its branch."""
        resumed = max(1, sequence.computed // self._page_size)
        used = self._hashes(sequence, [resumed, points.branch]).values()
        for first in self._first_turns:
            first.main.difference_update(used)
            first.others.difference_update(used)

        matched = self._hashes(sequence, range(points.branch, resumed - 1, -1)).values()
        if previous := next(filter(None, map(self._turns.get, matched)), None):
            points.is_next_turn = True
            points.earlier_edits = _thinned(previous.edits, points.prompt_end)
            kept = self._hashes(sequence, points.by_worth).values()
            superseded = (previous.own | previous.edits) - points.earlier_edits
            self._demote({previous.page_hashes[each] for each in superseded} - {*kept}, sequence)

    def end_turn(self, sequence: Sequence, points: ResumePoints, last: int) -> None:
        """The sequence has released its slots. `last` is the boundary of its last snapshot."""
        reached = {each for each in (*points.by_worth, last) if 0 < each <= last}
        own = reached - points.shared
        edits = points.earlier_edits | (own & {points.edit})
        turn = _Turn(own, edits, self._hashes(sequence, own | edits))
        for end in own & {points.next_turn, points.prompt_end, last}:
            self._turns[turn.page_hashes[end]] = turn
            self._turns.move_to_end(turn.page_hashes[end])
        while len(self._turns) > TURNS_KEPT:
            self._turns.popitem(last=False)
        if not points.is_next_turn:
            self._end_first_turn(sequence, points, {b for b in reached if b > points.branch})

    def _end_first_turn(self, sequence: Sequence, points: ResumePoints, new: set[int]) -> None:
        minor = {*filter(points.saves_little, new)}
        self._demote(self._hashes(sequence, minor).values(), sequence)
        if not (new := new - minor):
            return
        main = _spaced(new & {points.new_chat, points.next_turn, points.prompt_end}) or {max(new)}
        short = {each for each in main if each < points.branch + LONG_PROMPT_PAGES}
        owner = sequence.urgency.tenant, sequence.urgency.priority_class
        hashes = ({*self._hashes(sequence, each).values()} for each in (short, new - main))
        self._first_turns.append(_FirstTurn(owner, *hashes))

        turns = [each for each in self._first_turns if each.owner == owner]
        for turn in turns[:-WHOLE_FIRST_TURNS]:
            self._demote(turn.others, sequence)
            turn.others.clear()
        for turn in turns[:-RECENT_FIRST_TURNS]:
            self._demote(turn.main, sequence)
            self._first_turns.remove(turn)

    def _hashes(self, sequence: Sequence, boundaries: Iterable[int]) -> dict[int, bytes]:
        return {b: sequence.page_hash(b - 1, self._page_size) for b in boundaries if b}

    def _demote(self, page_hashes: Iterable[bytes], by: Sequence) -> None:
        slots = [slot for slot in map(self._snapshots.find, page_hashes) if slot is not None]
        for slot in sorted(slots):  # the order of a set of hashes differs from run to run
            self._snapshots.demote(slot, by.urgency.priority)


def _spaced(boundaries: set[int]) -> set[int]:
    """Without those that save little over an earlier one."""
    kept: list[int] = []
    for boundary in sorted(boundaries):
        if not kept or boundary >= kept[-1] + MIN_SAVED_PAGES:
            kept.append(boundary)
    return {*kept}


def _thinned(edits: set[int], end: int) -> set[int]:
    """As few as let an edit anywhere compute at most twice what follows it, up to `end`."""
    kept, ordered = [0], sorted(edits)
    for boundary, following in zip(ordered, [*ordered[1:], end], strict=False):
        if following - kept[-1] > end - following:
            kept.append(boundary)
    return {*kept[1:]}
