"""What the names of GGUF files say: their quantisation, and the parts of a split model."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from headway.exceptions import CheckpointError
from headway.models.parsing import unsupported

OTHER_QUANTISATION = (
    "choose a file in Q4_K_M, Q5_K_M, Q6_K, Q8_0, Q4_0, IQ4_XS, Q3_K_M, BF16 or F16"
)

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(
    r"(?<![A-Z\d])(?:[IT]?Q\d(?:_[A-Z\d]{1,3}(?![A-Z\d]))+|(?:BF|FP?|MXFP|NVFP)\d+(?:_MOE)?)"
)
_UNSUPPORTED_TAG = re.compile(r"IQ[12]|TQ|Q1_|Q2_0|NVFP")
_NOT_A_MODEL = re.compile(
    r"mmproj|imatrix\.gguf$|(^|/)(mtp|eagle3|dflash|dspark)[-/][^/]*$", re.IGNORECASE
)
"""An image encoder, a quantiser's statistics, or a draft model that serves the other files."""


def shard_name(filename: str, index: int) -> str | None:
    """Another part of the same split model, counted from 0. None if the name has no number."""
    name, found = _PART.subn(rf"-{index + 1:05}-of-\1", filename)
    return name if found else None


def model_files(filenames: Iterable[str]) -> list[str]:
    """The first file of each model. A model that is there both whole and split counts once."""
    files = {f for f in filenames if f.lower().endswith(".gguf") and not _NOT_A_MODEL.search(f)}
    return sorted(
        {whole if (whole := _PART.sub("", f)) in files else shard_name(f, 0) or f for f in files}
    )


def choices(files: list[str]) -> str:
    """What may follow `owner/model:` for each file: its tag if that is unique, or its name."""
    tags = list(map(_tag, files))
    unique = (t if t and tags.count(t) == 1 else f for f, t in zip(files, tags, strict=True))
    return ", ".join(sorted(unique))


def matching(files: list[str], wanted: str) -> list[str]:
    """`wanted` is a tag such as Q4_K_M, in either case, or a file's name."""
    tag = wanted.upper().removeprefix("UD-")
    return [f for f in files if wanted in (f, PurePosixPath(f).name) or _tag(f) == tag]


def choose(files: list[str], wanted: str) -> str:
    match matching(files, wanted):
        case []:
            raise CheckpointError(
                f"there is no GGUF file for {wanted}; choose from {choices(files)}"
            )
        case [file] if _UNSUPPORTED_TAG.match(_tag(file)):  # known before a long download
            raise unsupported(f"the quantisation {_tag(file)}", OTHER_QUANTISATION)
        case [file]:
            return file
        case several:
            raise CheckpointError(
                f"several files are {wanted}; put one after the colon: {', '.join(several)}"
            )


def _tag(filename: str) -> str:
    return "".join(_TAG.findall(filename.upper())[-1:])
