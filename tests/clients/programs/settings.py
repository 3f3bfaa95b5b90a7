"""What the manual tells users to type, so that the tests run its very lines."""

import re

from tests.manual import ROOT

_PAGE = (ROOT / "docs/guide/clients.md").read_text()

MODEL, CONTEXT = re.search(r"headway serve (\S+) --max-model-len (\d+)", _PAGE).groups()


def section(heading):
    return re.split(r"\n#+ ", _PAGE.split(f"\n### {heading}\n")[1])[0]


def block(heading, language):
    (text,) = re.findall(rf"```{language}\n(.*?)```", section(heading), re.DOTALL)
    return text


def quoted(heading, start):
    """The code in the section's prose that starts so."""
    return re.search(f"`({re.escape(start)}[^`]*)`", section(heading))[1]
