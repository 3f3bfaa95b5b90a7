"""A reply's text, as its tokens arrive."""

from codecs import getincrementaldecoder

from headway.checkpoints import Tokenizer

_Utf8Decoder = getincrementaldecoder("utf-8")


class Detokenizer:
    """Gives out text once nothing that follows can change it. No method raises.

    The pieces join up to the same text however it was split into tokens.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop: tuple[str, ...], *, continues_text: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        self._decoder = _Utf8Decoder(errors="replace")  # holds an unfinished character's bytes
        self._held = ""  # the longest end of the text that is the start of a stop string
        self._strip_space = tokenizer.strips_leading_space and not continues_text
        self.stopped: str | None = None
        """The stop string that has appeared, if any. The text ends just before it."""

    def add(self, token: int) -> str:
        if self.stopped or token in self._tokenizer.special_tokens:
            return ""
        return self._release(self._decoder.decode(self._tokenizer.token_bytes(token)))

    def flush(self) -> str:
        """What was held back, for a reply that ends without a stop string."""
        if self.stopped:
            return ""
        text = self._release(self._decoder.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new: str) -> str:
        if self._strip_space and new:
            new, self._strip_space = new.removeprefix(" "), False
        if not self._stop:
            return new

        text = self._held + new
        # The one that ends first wins, as it would if the text came a character at a time.
        found = [(at + len(stop), at) for stop in self._stop if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stopped, self._held = text[start:end], ""
            return text[:start]
        safe = min(start_of_overlap(text, stop) for stop in self._stop)
        self._held = text[safe:]
        return text[:safe]


def start_of_overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts, or `len(text)` if none does."""
    at = text.find(stop[:1], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[:1], at + 1)
    return at if at >= 0 else len(text)
