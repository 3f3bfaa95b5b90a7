"""`headway chat`."""

import sys
import unicodedata
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Annotated

from typer import Argument, Option

from headway.cli.serve import DEFAULT_URL
from headway.exceptions import HeadwayError, InvalidRequest

Messages = list[dict[str, str]]
Reply = Generator[tuple[str, str], None, None]
"""Yields more of the thinking and more of the answer. Closing it stops the reply."""
StreamReply = Callable[[Messages], Reply]
_FAINT, _NORMAL = "\x1b[2m", "\x1b[22m"


def chat(
    model: Annotated[
        str | None,
        Argument(
            help="A hub name, folder or GGUF file to run here. With --url, a name at that server.",
            metavar="[MODEL]",
        ),
    ] = None,
    url: Annotated[
        str | None, Option(help="An OpenAI-compatible server.", show_default=DEFAULT_URL)
    ] = None,
    api_key: Annotated[str | None, Option(help="The server's key.")] = None,
    system: Annotated[str | None, Option(help="A system message to start from.")] = None,
    temperature: Annotated[
        float | None, Option(help="0 takes the likeliest token.", show_default="the model's")
    ] = None,
    max_tokens: Annotated[int | None, Option(help="The most tokens in a reply.")] = None,
) -> None:
    """Chat in the terminal, with a running server or with a model in this process."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    if model is not None and url is None:
        _converse(_local_model(model, temperature, max_tokens), model, opening)
        return

    from headway.client.connection import RemoteServer, Unreachable

    with closing(RemoteServer(url or DEFAULT_URL, api_key)) as remote:
        try:
            name = model or remote.first_model()
        except Unreachable as error:
            raise HeadwayError(f"{error}. `headway chat MODEL` needs no server") from None
        fields = {"model": name, "temperature": temperature, "max_tokens": max_tokens}
        _converse(lambda messages: remote.chat({**fields, "messages": messages}), name, opening)


def _local_model(model: str, temperature: float | None, max_tokens: int | None) -> StreamReply:
    from headway.engine.chat.thinking import ThinkingParser
    from headway.llm import LLM, SamplingParams

    params = SamplingParams(temperature=temperature, max_tokens=max_tokens)
    llm = LLM(model)

    def stream_reply(messages: Messages) -> Reply:
        parser = ThinkingParser(llm._input_processor.chat_prompt(messages).thinking)
        with closing(llm.stream(messages, params)) as outputs:
            for output in outputs:
                yield parser.read(output.outputs[0].text, is_last=output.finished)

    return stream_reply


def _converse(stream_reply: StreamReply, name: str, opening: Messages) -> None:
    """Each line of input is a turn. Piped input gets the replies alone, and ends at an error."""
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 - importing it gives `input` line editing and history
        print(f"Chatting with {_printable(name)}. /clear starts afresh, and Ctrl-D leaves.")
    history = opening
    while (line := _read_line("> " if interactive else "")) is not None:
        if line == "/clear":
            history = opening
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                answer = _show(
                    stream_reply(asked), with_thinking=interactive and sys.stdout.isatty()
                )
            except KeyboardInterrupt:
                if not interactive:
                    raise
            except HeadwayError as error:
                if not interactive:
                    raise
                print(f"error: {_printable(str(error))}", file=sys.stderr)
            else:
                history = [*asked, {"role": "assistant", "content": answer}]


def _read_line(prompt: str) -> str | None:
    try:
        return input(prompt).strip()
    except EOFError:
        return None
    except UnicodeDecodeError:
        raise InvalidRequest(f"the input is not {sys.stdin.encoding} text") from None


def _show(reply: Reply, *, with_thinking: bool) -> str:
    """Returns the answer, which is all that the chat remembers."""
    answer, has_begun, is_in_thought = "", False, False
    try:
        with closing(reply):
            for thought, text in reply:
                if thought and with_thinking:
                    print(_FAINT + _printable(thought) + _NORMAL, end="")
                    is_in_thought = True
                if text and is_in_thought:
                    print("\n")
                    is_in_thought = False
                print(_printable(text), end="", flush=True)
                answer, has_begun = answer + text, True
    finally:
        if has_begun:
            print()
    return answer


def _printable(text: str) -> str:
    """Removes control characters, through which a model or a server could drive the terminal."""
    return "".join(char for char in text if char in "\n\t" or unicodedata.category(char) != "Cc")
