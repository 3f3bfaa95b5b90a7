"""A reply's text, as its tokens arrive."""

from codecs import getincrementaldecoder

from headway.checkpoints import Tokenizer
from headway.engine.chat.conversation import ChatPrompt
from headway.engine.chat.reply_parser import ReplyParser
from headway.engine.overlap import start_of_overlap

_Utf8Decoder = getincrementaldecoder("utf-8")


class Detokenizer:
    """Gives out text once nothing that follows can change it. No method raises.

    The pieces join up to the same text however it was split into tokens.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: tuple[str, ...],
        *,
        continues_text: bool,
        chat: ChatPrompt | None = None,
    ) -> None:
        """In the reply to a `chat`, a stop string does not count in a thought or in a call."""
        self._tokenizer = tokenizer
        self._stop = stop
        self._parser = ReplyParser(chat, streams=True) if chat and stop else None
        self._decoder = _Utf8Decoder(errors="replace")  # holds an unfinished character's bytes
        self._held = ""  # the text from the first place where a stop string may yet begin
        self._answer = ""  # the characters of `_held` that are known to be answer
        self._offsets: list[int] = []  # where in `_held` each of those is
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
        return self._release(self._decoder.decode(b"", final=True), is_last=True)

    def _release(self, new: str, *, is_last: bool = False) -> str:
        if self._strip_space and new:
            new, self._strip_space = new.removeprefix(" "), False
        if not self._stop:
            return new

        undecided = self._hold(new, is_last)
        text, answer = self._held, self._answer
        # The one that ends first wins, as it would if the text came a character at a time.
        found = [(at + len(stop), at) for stop in self._stop if (at := answer.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stopped = answer[start:end]
            return text[: self._offsets[start]]

        safe = len(answer)
        is_in_answer = not self._parser or self._parser.is_in_answer
        if is_in_answer and not is_last:  # no stop spans a thought or a call
            safe = min(start_of_overlap(answer, stop) for stop in self._stop)
        cut = self._offsets[safe] if safe < len(answer) else len(text) - undecided
        self._held, self._answer = text[cut:], answer[safe:]
        self._offsets = [offset - cut for offset in self._offsets[safe:]]
        return text[:cut]

    def _hold(self, new: str, is_last: bool) -> int:
        """Appends `new`. Returns how many characters at its end may yet be answer or markup."""
        start, parser = len(self._held), self._parser
        self._held += new
        if not parser:
            self._add_answer(new, len(self._held))
            return 0
        # A character at a time, since the parser does not say where in a text it dropped markup.
        for end, character in enumerate(new, start + 1):
            if answer := parser.read_answer(character, is_last=False):
                self._add_answer(answer, end - parser.num_unread)
        if is_last:
            self._add_answer(parser.read_answer("", is_last=True), len(self._held))
        return 0 if is_last else parser.num_unread

    def _add_answer(self, answer: str, end: int) -> None:
        self._answer += answer
        self._offsets += range(end - len(answer), end)
