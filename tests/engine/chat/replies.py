"""Gathers what a `ReplyParser` makes of a reply."""

from headway.engine.chat.reply_parser import (
    ArgumentsDelta,
    ReplyParser,
    ThinkingDelta,
    ToolCallStart,
)


def parse(prompt, pieces, *, streams=False, has_shape=False):
    """The thinking, the text, and each call's name and the text of its arguments."""
    parser = ReplyParser(prompt, streams=streams, has_shape=has_shape)
    thought, text, calls = "", "", []
    for n, piece in enumerate(pieces, 1):
        for part in parser.read(piece, is_last=n == len(pieces)):
            match part:
                case str():
                    text += part
                case ThinkingDelta():
                    thought += part.text
                case ToolCallStart():
                    calls.append([part.name, ""])
                case ArgumentsDelta():
                    calls[-1][1] += part.text
    return thought, text, list(map(tuple, calls))
