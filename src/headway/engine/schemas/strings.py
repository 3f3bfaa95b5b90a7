"""Turns what a schema says of a string into patterns that llguidance can compile."""

import re
from collections.abc import Iterator
from typing import Any

from headway.validation.values import Json

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DATE = (
    r"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-"
    r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    rf"|{_LEAP_YEAR}-02-29)"
)
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_MINUTE})"
_HOURS = r"T(\d{1,5}H(\d{1,7}M(\d{1,9}S)?)?|\d{1,7}M(\d{1,9}S)?|\d{1,9}S)"
_DAYS = r"(\d{1,6}Y(\d{1,6}M(\d{1,6}D)?)?|\d{1,6}M(\d{1,6}D)?|\d{1,6}D)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_EMAIL = rf"([\w'+-]+\.)*[\w'+-]*[\w+-]@({_LABEL}\.)+[a-zA-Z]{{2,63}}"
_URL_CHARACTER = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
_FRAGMENT = f"(#{_URL_CHARACTER}*)?"
_URL_END = f"{_URL_CHARACTER}*{_FRAGMENT}"
_PORT = r"([1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*"
_REGEX_CLASS = r"\[\^?(a-z|A-Z|0-9|\\[dsw.]|[\w .@+%])+-?\]"
_REGEX_ATOM = r"([^\\\[\](){}|*+?^$]|\\[dDsSwWnt.\\/()\[\]*+?$-]|" + _REGEX_CLASS + ")"
_REGEX_COUNT = r"([*+?]|\{\d{1,3},?\}|\{[01],[1-9]\d?\}|\{\d,[1-9]\d\})?"


def _either(*patterns: str) -> str:
    return f"({'|'.join(patterns)})"


def _numbers(numbers: range) -> str:
    return _either(*map(str, numbers))


def _groups(least: int, most: int) -> str:
    some = f"{_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}}" if most else ""
    return some if least or not most else f"({some})?"


def _ipv4_network(bits: int) -> str:
    """The bits of the address past the prefix must be zero."""
    kept = [min(max(bits - start, 0), 8) for start in range(0, 32, 8)]
    octets = [_OCTET if each == 8 else _numbers(range(0, 256, 256 >> each)) for each in kept]
    return r"\.".join(octets) + f"/{bits}"


def _uuid(version: int) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(symbols: str) -> str:
    digit = f"[A-Za-z0-9{symbols}]"
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_IPV6 = _either(_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8)))
_IPV4_INTERFACE = f"{_IPV4}/{_numbers(range(33))}"
_IPV6_INTERFACE = f"{_IPV6}/{_numbers(range(129))}"
_IPV4_NETWORK = _either(*map(_ipv4_network, range(33)))
_IPV6_NETWORK = _either(
    f"{_IPV6}/128", *(f"{_groups(n, n)}::/{_numbers(range(16 * n, 128))}" for n in range(8))
)
_HOST = _either(r"([\w-]+\.)*(\d[\d-]*)?[a-zA-Z][\w-]*", _IPV4, rf"\[{_IPV6}\]")
_AFTER_SCHEME = rf"://([\w.~-]+(:[\w.~!$&*+=%-]+)?@)?{_HOST}(:{_PORT})?([/?]{_URL_END}|{_FRAGMENT})"
_URI = _SCHEME + _either(_AFTER_SCHEME, rf":(///|/)?[\w+?.~]{_URL_END}")
_RELATIVE_URI = rf"/?([\w.~-]+([/?]{_URL_CHARACTER}*)?)?{_FRAGMENT}"
_POINTER = "(/([^~/]|~[01])*)*"
_REGEX_TERM = f"{_REGEX_ATOM}{_REGEX_COUNT}"

_STANDARD_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P({_DAYS}({_HOURS})?|{_HOURS}|\d{{1,6}}W)",
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "idn-hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "iri": _URI,
    **dict.fromkeys(("uri-reference", "iri-reference"), f"{_URI}|{_RELATIVE_URI}"),
    "uri-template": r"([\w.~:/?#@!$&()*+,;=-]|\{[+#./;?&]?\w+\*?(,\w+\*?)*\})*",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    "regex": rf"\^?({_REGEX_TERM}|\((\?:)?({_REGEX_TERM}|\|)*\){_REGEX_COUNT}|\|)*\$?",
}
"""Narrower than llguidance's own, which allow such things as 29 February 2023 and port 99999."""
_PYDANTIC_FORMATS = {
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "fraction": r"-?\d+(\.\d+|/[1-9]\d*)?",
    "name-email": rf"\w+( \w+)* <{_EMAIL}>|{_EMAIL}",
    "multi-host-uri": _SCHEME + _AFTER_SCHEME,
    "ipvanyaddress": _either(_IPV4, _IPV6),
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": _either(_IPV4_INTERFACE, _IPV6_INTERFACE),
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": _either(_IPV4_NETWORK, _IPV6_NETWORK),
}
"""These give way to a schema's own pattern, since zod means other things by some of the names."""
_HTTP_URL_LENGTH = 2083
"""The `maxLength` by which alone pydantic's `HttpUrl` differs from its other URLs."""

_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
"""How the pattern for a `Decimal` begins, in the versions of pydantic that write one."""
_DECIMAL_ENDS = re.compile(
    r"\\d\*\\\.\?\\d(?:\*|\{0,(?P<only_places>\d+)\}0\*)\$"
    r"|\(\?:\\d\{0,(?P<whole>\d+)\}\|\(\?=\[\\d\.\]\{1,\d+\}0\*\$\)"
    r"\\d(?:\*|\{0,(?P=whole)\})\\\.\\d(?:\*|\{0,(?P<places>\d+)\})0\*\$\)"
)
_ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
_NEGATIVE_LOOK_AHEADS = {r"(?!\.)": "^[^.]|^$", r"(?!.*\.\.)": r"^\.?([^.]+\.)*[^.]*$"}
"""Those of zod's email, and patterns that say the same."""
_IN_LARK = {
    **{"/": r"\x2f", r"\/": r"\x2f", "\n": r"\n"},
    **{r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9a-zA-Z_]", r"\W": "[^0-9a-zA-Z_]"},
}
"""A slash would end a terminal, and there these classes take every script's digits and letters."""
_PIECE = re.compile(
    r"\\[pPux]\{[^}]*\}|\\u\w{4}|\\x\w\w|\\[pP]?.|\[\^?(?:\\.|[^\]\\])*\]|.", re.DOTALL
)
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")


def patterns_of(schema: Json) -> list[Any]:
    """The patterns that a string must all match, for the schema's `pattern` and `format`.

    A format that is not listed above, such as `path` or `password`, is only a description.
    """
    own = _without_look_aheads(schema["pattern"]) if "pattern" in schema else []
    name = str(schema.get("format", schema.get("contentEncoding")))
    format = _STANDARD_FORMATS.get(name) or (None if own else _PYDANTIC_FORMATS.get(name))
    if name == "uri" and schema.get("maxLength") == _HTTP_URL_LENGTH and not own:
        format = f"https?{_AFTER_SCHEME}"
    elif name == "binary" and "maxLength" in schema:
        format = r"[\x00-\x7f]*"  # pydantic counts bytes, and JSON Schema counts characters
    return [*own, f"^({format})$"] if format else own


def has_look_around(pattern: object) -> bool:
    return isinstance(pattern, str) and any(
        _LOOK_AROUND.match(pattern, piece.start()) for piece in _PIECE.finditer(pattern)
    )


def decimal_digits(pattern: object) -> tuple[int | None, int | None] | None:
    """For a `Decimal`'s pattern: the most digits before its point, and after. None is no limit,
    except that where only the first is limited, that limit is on the two together."""
    if not (isinstance(pattern, str) and pattern.startswith(_DECIMAL)):
        return None
    if not (found := _DECIMAL_ENDS.fullmatch(pattern, len(_DECIMAL))):
        return None
    whole, places = found["whole"], found["places"] or found["only_places"]
    return int(whole) if whole else None, int(places) if places else None


def _decimal(whole: int | None, places: int | None) -> str:
    def number(before: int | None, after: int | None) -> str:
        rest = "*" if before is None else f"{{0,{before - 1}}}"
        integer = "0" if before == 0 else rf"(0|[1-9]\d{rest})"
        return integer if after == 0 else rf"{integer}(\.\d{{1,{after or ''}}})?"

    if whole is not None and places is None:
        return f"^-?{_either(*(number(n, whole - n) for n in range(1, whole + 1)))}$"
    return f"^-?{number(whole, places)}$"


def _without_look_aheads(pattern: Any) -> list[Any]:
    """A look-ahead at the start becomes a pattern of its own. Most others stay, and are refused."""
    if not has_look_around(pattern):
        return [pattern]
    if digits := decimal_digits(pattern):
        return [_decimal(*digits)]
    if pattern == _ZOD_DURATION:
        return [f"^{_STANDARD_FORMATS['duration']}$"]
    caret, *rest = _terms(pattern)
    if caret != "^" or "|" in rest:
        return [pattern]
    patterns = []
    while len(rest) > 1 and rest[1] not in "*+?{":
        if rest[0] in _NEGATIVE_LOOK_AHEADS:
            patterns.append(_NEGATIVE_LOOK_AHEADS[rest.pop(0)])
        elif rest[0].startswith("(?="):
            inside = rest.pop(0)[3:-1]
            patterns.append(f"^({inside})" if "|" in _terms(inside) else f"^{inside}")
        else:
            break
    return [*patterns, "^" + "".join(rest)]


def within_lengths(pattern: str, least: int, most: int | None) -> str | None:
    """One pattern for the matches that have such a length. None unless it is anchored, has no
    groups, and repeats at most one of its characters a varying number of times."""
    caret, *terms = _terms(pattern) if pattern else [""]
    if caret != "^" or terms[-1:] != ["$"] or any(term[0] in "(|" for term in terms):
        return None
    shape = "".join(term if term in "*+?{},0123456789" else "x" for term in terms[:-1])
    if not (found := re.fullmatch(r"([x\d]+)(\*|\+|\{(\d+),(\d*)\})([x\d]*)", shape)):
        return None
    fixed = len(found[1]) + len(found[5]) - 1
    low = max(int(found[3] or found[2] == "+"), least - fixed)
    highs = [int(found[4])] if found[4] else []
    high = min(highs if most is None else [*highs, most - fixed], default="")
    terms[slice(*found.span(2))] = [f"{{{low},{high}}}"]
    return "^" + "".join(terms)


def string_terminal(schema: Json) -> str:
    """A terminal of Lark for the text of a rewritten string, without JSON's quotes and escapes."""
    terminals = []
    for part in (schema, *schema.get("allOf", ())):
        if part.keys() & {"minLength", "maxLength"}:
            terminals.append(f"/(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})/")
        if "pattern" in part:
            terminals.append(f"/{_whole_text(part['pattern'])}/")
    return " & ".join(terminals) or "/(?s:.*)/"


def _whole_text(pattern: str) -> str:
    """A pattern may match anywhere unless it is anchored, but a terminal matches all of a text."""
    branches: list[list[str]] = [[]]
    for term in _terms(pattern):
        if term == "|":
            branches.append([])
        else:
            branches[-1].append(term)
    regexes = []
    for terms in branches:
        terms = terms[1:] if terms[:1] == ["^"] else ["(?s:.*)", *terms]
        terms = terms[:-1] if terms[-1:] == ["$"] else [*terms, "(?s:.*)"]
        regexes.append("".join(terms))
    return re.sub(r"\\.|[/\n]", lambda found: _IN_LARK.get(found[0], found[0]), _either(*regexes))


def _terms(pattern: str) -> Iterator[str]:
    """The pattern's outermost pieces: whole groups, classes, escapes and single characters."""
    depth = start = 0
    for piece in _PIECE.finditer(pattern):
        depth += (piece[0] == "(") - (piece[0] == ")")
        if depth == 0 or piece.end() == len(pattern):
            yield pattern[start : (start := piece.end())]
