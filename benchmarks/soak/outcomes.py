"""How each request ended, and what went wrong."""

import asyncio
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Collection, Iterator
from contextlib import contextmanager
from math import inf

import httpx

HANG_SECONDS = 240


class Refused(Exception):
    """The server named its error. The argument is the error's code, or else its type."""


class WrongAnswer(Exception):
    """The server did what it must not."""


def expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise WrongAnswer(f"got {got!r:.300}, and expected {wanted!r:.300}")


class OutcomeLog:
    def __init__(self) -> None:
        self.outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.faults: list[str] = []
        self._excused_until: dict[str, float] = {}

    @contextmanager
    def excusing(self, error: str) -> Iterator[None]:
        """The error is a fair answer to any request that overlaps the block."""
        self._excused_until[error] = inf
        try:
            yield
        finally:
            self._excused_until[error] = time.monotonic()

    async def watch(self, kind: str, work: Awaitable[None], may_get: Collection[str] = ()) -> None:
        """`may_get` has the errors that are a fair answer to this kind of request."""
        began = time.monotonic()
        try:
            await asyncio.wait_for(work, HANG_SECONDS)
        except Refused as error:
            self.outcomes[kind][str(error)] += 1
            if str(error) not in may_get and self._excused_until.get(str(error), 0) < began:
                self.fault(f"{kind} was refused: {error} {getattr(error, '__notes__', '')}")
        except TimeoutError:
            self.fault(f"{kind} hung for {HANG_SECONDS} s")
        except (WrongAnswer, httpx.HTTPError) as error:
            self.fault(f"{kind}: {error!r}")
        else:
            self.outcomes[kind]["right"] += 1

    def fault(self, problem: str) -> None:
        self.faults.append(problem)
        print(f"fault: {problem}", file=sys.stderr)

    def table(self) -> str:
        rows = [
            f"| {kind} | {', '.join(f'{n:,} {how}' for how, n in counts.most_common())} |"
            for kind, counts in sorted(self.outcomes.items())
        ]
        return "\n".join(["| what | outcomes |", "|---|---|", *rows])
