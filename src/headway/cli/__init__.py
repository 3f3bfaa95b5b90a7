"""The `headway` command. Each command imports what it needs only when it runs."""

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import headway
from headway.cli.batch import batch
from headway.cli.bench import bench
from headway.cli.chat import chat
from headway.cli.graph import graph
from headway.cli.serve import ServeCommand, serve
from headway.cli.status import status
from headway.exceptions import HeadwayError


class _OneLineErrors(TyperGroup):
    """Prints each `HeadwayError` as one line, so that a traceback always means a bug."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except HeadwayError as error:
            print(f"error: {error}", file=sys.stderr)
            raise typer.Exit(1) from None
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            raise typer.Exit(130) from None


app = typer.Typer(
    cls=_OneLineErrors,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=ServeCommand)(serve)
app.command()(chat)
app.command()(batch)
app.command()(status)
app.command()(graph)
app.command()(bench)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"headway {headway.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Serve models so that urgent requests never wait behind bulk work."""


def main() -> None:
    app(prog_name="headway")
