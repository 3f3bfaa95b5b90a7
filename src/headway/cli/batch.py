"""`headway batch`."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from headway.exceptions import HeadwayError, InvalidRequest

if TYPE_CHECKING:
    from headway.client.batch.run import BatchApi
    from headway.client.batch.sources import BatchSource

MAX_MODELS = 8
_TIMEOUT_SECONDS = 300


class Quoting(StrEnum):
    csv = "csv"
    none = "none"


def batch(
    input: Annotated[
        Path,
        Argument(help="OpenAI's batch input, or with --template CSV, TSV or JSON.", metavar="IN"),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The JSON Lines file to write.")],
    model: Annotated[
        str | None, Option(help="The model for every line.", show_default="what each line names")
    ] = None,
    url: Annotated[
        str | None, Option(help="A Headway server to run it on.", show_default="in this process")
    ] = None,
    api_key: Annotated[str | None, Option(help="The server's key.")] = None,
    template: Annotated[
        str | None, Option(help='The prompt for each record, such as "Summarise: {text}".')
    ] = None,
    system: Annotated[str | None, Option(help="A system message for each record.")] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, help="The most tokens in each record's reply.")
    ] = None,
    temperature: Annotated[
        float | None, Option(min=0, help="0 takes the likeliest token.", show_default="the model's")
    ] = None,
    encoding: Annotated[
        str | None, Option(help="Of the records, such as cp1252.", show_default="UTF-8, 16 or 32")
    ] = None,
    quoting: Annotated[
        Quoting | None,
        Option(help="Whether quotes enclose cells, or are text.", show_default="as the rows show"),
    ] = None,
) -> None:
    """Answer every line of a file. After Ctrl-C, the same command resumes."""
    from headway.client.batch.run import OutputFile, run
    from headway.client.batch.sources import PromptOptions, RecordFile, RequestFile, fingerprint

    options = [template, system, max_tokens, temperature, encoding]
    options += [quoting.value] if quoting else []  # a run without it keeps its fingerprint
    if template is None and any(each is not None for each in options):
        raise InvalidRequest(
            "--system, --max-tokens, --temperature, --encoding and --quoting need --template"
        )
    is_quoted = None if quoting is None else quoting is Quoting.csv
    with _explaining_files():
        if not input.is_file():
            raise InvalidRequest(f"{input} is not a file")
        output_file = OutputFile(output, fingerprint(input, model, *options))
        if output_file.is_written():
            print(f"{output} has the results already. Delete it to run them again.")
            return
        with _naming_input(input):
            source: BatchSource
            if template is None:
                source = RequestFile(input)
            else:
                prompt_options = PromptOptions(template, system, max_tokens, temperature)
                resumes = output_file.has_begun
                source = RecordFile(input, encoding, prompt_options, is_quoted, resumes=resumes)
        if source.notice:
            print(source.notice, file=sys.stderr)
        models = [model] if model else source.models
        with output_file.locked(), _server(url, api_key, models, output_file.folder) as api:
            try:
                summary = run(api, source, model, output_file)
            except KeyboardInterrupt:
                goes_on = "The job goes on at the server. " if url and output_file.run else ""
                print(f"{goes_on}Run the same command to resume.", file=sys.stderr)
                raise
    print(f"Wrote {output}: {summary.completed:,} answered, {summary.failed:,} failed.")
    if summary.status != "completed":
        raise HeadwayError(f"the job was {summary.status} at the server")
    if not summary.completed:
        raise HeadwayError(f"every line failed; the first is {summary.first_error}")
    if summary.failed:
        print(f"The first to fail is {summary.first_error}", file=sys.stderr)


@contextmanager
def _server(
    url: str | None, api_key: str | None, models: list[str], folder: Path
) -> Iterator["BatchApi"]:
    from headway.client.batch.run import BatchApi

    if url:
        with closing(BatchApi(url, api_key, timeout=_TIMEOUT_SECONDS)) as api:
            yield api
        return
    if not 0 < len(models) <= MAX_MODELS:
        raise InvalidRequest(f"the input names {len(models)} models; give --model, or --url")

    from headway.hosting.model import model
    from headway.server.foreground import serving_privately

    key = secrets.token_hex(16)
    with (
        serving_privately({name: model(name) for name in models}, key, folder) as private_url,
        closing(BatchApi(private_url, key, timeout=_TIMEOUT_SECONDS, direct=True)) as api,
    ):
        yield api


@contextmanager
def _naming_input(input: Path) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        if error.field == "template":
            raise InvalidRequest(f"--{error}") from None
        raise InvalidRequest(f"{input}: {error}") from None


@contextmanager
def _explaining_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HeadwayError(f"cannot use {error.filename or 'a file'}: {error.strerror}") from None
