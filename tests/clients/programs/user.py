"""A new user's account: an empty home folder, a clean environment and a project to work on."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from PIL import Image

from tests.manual import ROOT
from tests.server.process import PATIENCE

NODE_MODULES = ROOT / "build/npm/node_modules"
OPEN_WEBUI = ROOT / "build/open-webui"
MCP_SERVER = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_server.py"))]}

BEFORE, AFTER = "high tide: unknown", "high tide: 06:42"


class User:
    def __init__(self, folder):
        self.home, self.project, temporary = (folder / each for each in ("home", "work", "tmp"))
        for each in (self.home, self.project, temporary):
            each.mkdir()
        self.notes, self.screenshot = self.project / "notes.txt", self.project / "screenshot.png"
        self.notes.write_text(f"{BEFORE}\n")
        Image.new("RGB", (64, 64), "navy").save(self.screenshot)
        programs = NODE_MODULES / ".bin", OPEN_WEBUI / "bin", Path(shutil.which("node")).parent
        path = ":".join(map(str, [*programs, "/usr/bin", "/bin"]))
        self._environment = {"HOME": str(self.home), "TMPDIR": str(temporary), "PATH": path}

    def configure(self, path, text):
        (self.home / path).parent.mkdir(exist_ok=True)
        (self.home / path).write_text(text)

    def write_long_file(self, name, tokens):
        """In letters that the scripted model has no tokens for, so that each byte is one."""
        (self.project / name).write_text(("ж" * 49 + "\n") * (tokens // 100))
        return self.project / name

    def start(self, lines, *arguments, stdin=subprocess.DEVNULL, stdout=None):
        """Runs lines of shell, with more arguments for the last, in a process group of its own."""
        command = ["sh", "-ec", f'{lines.strip()} "$@"', "sh", *map(str, arguments)]
        return subprocess.Popen(
            command,
            cwd=self.project,
            env=self._environment,
            stdin=stdin,
            stdout=stdout,
            text=True,
            process_group=0,
        )

    def run(self, lines, *arguments):
        """Returns what it prints. Its errors go to the test's own output."""
        process = self.start(lines, *arguments, stdout=subprocess.PIPE)
        try:
            return process.communicate(timeout=PATIENCE)[0].strip()
        finally:
            stop(process)


def stop(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def cached_shares(turns):
    """For each turn but the first, the part of the previous prompt that the cache had."""
    shares = [min(1, turn.cached_tokens / last.prompt_tokens) for last, turn in pairwise(turns)]
    print(f"prompts: {[turn.prompt_tokens for turn in turns]}")
    print(f"cached: {', '.join(f'{share:.1%}' for share in shares)}")
    return shares
