import os
import pty
import socket
import subprocess
from select import select

import pytest

from tests.engine import templates
from tests.server.process import HEADWAY, PATIENCE, run_headway, serving

GREEDY = ["--temperature=0", "--max-tokens=12"]


@pytest.fixture(scope="module")
def server(tiny_model):
    with serving(tiny_model, "--api-key=sesame") as server:
        yield server


def chat(server, stdin, *flags):
    return run_headway("chat", "--url", server.url, "--api-key=sesame", *flags, stdin=stdin)


def test_a_model_in_process_and_behind_a_server_say_the_same(server, tiny_model):
    flags = [*GREEDY, "--system=Be brief"]
    remote = chat(server, "Hello\nAnd then?\n", *flags)
    local = run_headway("chat", tiny_model, *flags, stdin="Hello\nAnd then?\n")

    assert (remote.returncode, local.returncode) == (0, 0)
    assert remote.stdout.strip()
    assert remote.stdout == local.stdout


def test_thinking_is_shown_only_on_a_terminal(tmp_path):
    model = templates.write_with_template(tmp_path, templates.THINKING)  # it begins in a thought
    assert run_headway("chat", model, *GREEDY, stdin="Hello\n").stdout == "\n"

    user, terminal = pty.openpty()
    with os.fdopen(user, "r+b", buffering=0) as screen, os.fdopen(terminal):
        screen.write(b"Hello\n")
        command = [*HEADWAY, "chat", model, *GREEDY]
        with subprocess.Popen(command, stdin=terminal, stdout=terminal) as process:
            shown = b""
            while shown.count(b"> ") < 2 and select([screen], [], [], PATIENCE)[0]:
                shown += screen.read(4096)
            process.kill()
    assert b"\x1b[2m" in shown


def test_a_chat_remembers_until_it_is_cleared(server):
    once = chat(server, "Hello\n", *GREEDY).stdout
    assert chat(server, "Hello\n/clear\n\nHello\n", *GREEDY).stdout == once * 2
    assert chat(server, "Hello\nHello\n", *GREEDY).stdout != once * 2


def test_a_model_cannot_send_control_characters_to_the_terminal(server):
    # Among a random model's bytes, about one in twelve is a control character.
    text = chat(server, "Hello\n" * 8, "--temperature=2", "--max-tokens=60").stdout
    assert text.strip()
    assert [char for char in text if char < " " and char not in "\n\t"] == []


def test_the_url_may_end_in_v1(server):
    result = chat(server, "Hello\n", *GREEDY, "--url", f"{server.url}/v1/")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("stdin", "flags", "says"),
    [
        ("Hello\n", ["--api-key=wrong"], "--api-key"),
        ("Hello\n", ["other-model"], "use 'model'"),
        ("Z" * 3000, [], "2048"),
    ],
    ids=["key", "model", "length"],
)
def test_a_refusal_is_one_line(server, stdin, flags, says):
    result = chat(server, stdin, *flags)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert says in line


def test_without_a_server_it_says_how_to_start_one():
    with socket.socket() as bound_but_closed_to_all:
        bound_but_closed_to_all.bind(("127.0.0.1", 0))
        host, port = bound_but_closed_to_all.getsockname()
        result = run_headway("chat", "--url", f"{host}:{port}")
    (line,) = result.stderr.splitlines()
    assert "headway serve MODEL" in line
