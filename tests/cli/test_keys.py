import socket

import pytest

from tests.cli.test_serve import only_error
from tests.server.process import run_headway


@pytest.mark.parametrize("command", ["status", "batch in.csv -o out.jsonl --template={text}"])
def test_a_key_that_cannot_be_sent_is_not_shown(tmp_path, command):
    (tmp_path / "in.csv").write_text("text\nHello\n")
    with socket.create_server(("127.0.0.1", 0)) as listening:
        flags = f"--url=127.0.0.1:{listening.getsockname()[1]}", "--api-key=sesame\r"
        error = only_error(run_headway(*command.split(), *flags, cwd=tmp_path))
    assert "--api-key must be" in error
    assert "sesame" not in error
