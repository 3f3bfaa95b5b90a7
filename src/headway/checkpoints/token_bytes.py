"""How a vocabulary writes bytes as text.

`tokenizers` decodes only to strings, which loses a token that holds part of a character.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from tokenizers import decoders

from headway.models.parsing import unsupported

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(0x100)) - set(_PRINTABLE))
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"


@dataclass(frozen=True)
class TokenDecoder:
    is_byte_level: bool
    """GPT-2's scheme, in which a printable byte stands for itself and the rest are moved up to
    U+0100. Otherwise SentencePiece's: text with a mark for each space."""
    strips_leading_space: bool = False
    byte_fallback: bool = False
    """Whether tokens such as <0x0A> stand for bytes."""

    def to_bytes(self, piece: str, *, added: bool) -> bytes:
        if self.is_byte_level:
            is_text = added or not _BYTE_OF_CHARACTER.keys() >= set(piece)
            return piece.encode() if is_text else bytes(map(_BYTE_OF_CHARACTER.__getitem__, piece))
        if self.byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return piece.replace(SPACE_MARK, " ").encode()


def sentencepiece_decoder(*, strips_leading_space: bool) -> decoders.Decoder:
    strip = [decoders.Strip(" ", left=1)] if strips_leading_space else []
    return decoders.Sequence(
        [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )


def read_token_decoder(decoder: decoders.Decoder | None) -> TokenDecoder:
    """The byte-exact equivalent of the library's `decoder`."""
    # A sequence of decoders shows its steps only in its serialised form.
    described: Any = json.loads(decoder.__getstate__()) if decoder else {"type": None}
    steps = described.get("decoders", [described])
    if [step["type"] for step in steps] == ["ByteLevel"]:
        return TokenDecoder(is_byte_level=True)

    strips_leading_space = byte_fallback = False
    for step in steps:
        match step:
            case {"type": "Replace", "pattern": {"String": "▁"}, "content": " "} | {"type": "Fuse"}:
                pass
            case {"type": "ByteFallback"}:
                byte_fallback = True
            case {"type": "Strip", "content": " ", "start": 1, "stop": 0}:
                strips_leading_space = True
            case {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}:
                strips_leading_space = scheme != "never"
            case _:
                raise unsupported(
                    f"the decoder {step['type']} in tokenizer.json",
                    "choose a model with a byte-level or SentencePiece vocabulary",
                )
    return TokenDecoder(False, strips_leading_space, byte_fallback)
