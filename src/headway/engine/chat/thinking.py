"""Tells a model's thinking from its answer, as its text arrives."""

from enum import Enum, auto

from headway.engine.overlap import start_of_overlap

OPENER, CLOSER = "<think>", "</think>"


class Thinking(Enum):
    NEVER = auto()
    MAYBE = auto()
    """The reply may begin with the opener."""
    BEGUN = auto()

    @staticmethod
    def after(prompt: str, prefill: str, *, can_think: bool) -> "Thinking":
        """Some templates open the thought themselves, or close an empty one to turn it off."""
        end = prompt.rstrip()
        if not can_think or end.endswith(CLOSER) or CLOSER in prefill:
            return Thinking.NEVER
        if prefill:
            return Thinking.BEGUN if prefill.startswith(OPENER) else Thinking.NEVER
        return Thinking.BEGUN if end.endswith(OPENER) else Thinking.MAYBE


class ThoughtReader:
    """The line breaks around a thought are part of neither it nor the answer."""

    def __init__(self, thinking: Thinking) -> None:
        self._state = thinking
        self._unread = ""
        self._at_edge = thinking is Thinking.BEGUN

    @property
    def is_thinking(self) -> bool:
        return self._state is Thinking.BEGUN

    def read(self, text: str, *, is_last: bool) -> tuple[str, str]:
        """What is now known to be thought, and answer."""
        self._unread += text
        if self._state is Thinking.MAYBE:
            if self._unread.startswith(OPENER):
                self._cross(len(OPENER), Thinking.BEGUN)
            elif is_last or not OPENER.startswith(self._unread):
                self._state = Thinking.NEVER
        thought = self._thought(is_last) if self._state is Thinking.BEGUN else ""
        return thought, self._take(len(self._unread)) if self._state is Thinking.NEVER else ""

    def _thought(self, is_last: bool) -> str:
        at = self._unread.find(CLOSER)
        end = at if at >= 0 else None if is_last else start_of_overlap(self._unread, CLOSER)
        thought = self._take(len(self._unread[:end].rstrip("\n")))
        if at >= 0:
            self._cross(self._unread.find(CLOSER) + len(CLOSER), Thinking.NEVER)
        return thought

    def _cross(self, count: int, state: Thinking) -> None:
        self._unread, self._state, self._at_edge = self._unread[count:], state, True

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        if self._at_edge:
            taken = taken.lstrip("\n")
            self._at_edge = not taken
        return taken
