"""`headway graph`."""

from enum import StrEnum
from typing import Annotated

from typer import Argument, Option


class Format(StrEnum):
    TEXT = "text"
    MERMAID = "mermaid"


def graph(
    target: Annotated[str, Argument(help="The app, as module:variable.", metavar="MODULE:APP")],
    format: Annotated[Format, Option(help="How to draw it.")] = Format.TEXT,
) -> None:
    """Draw an app without starting it."""
    from headway.deployments.drawing import as_mermaid, as_text
    from headway.deployments.importing import import_app

    print((as_text if format is Format.TEXT else as_mermaid)(import_app(target)))
