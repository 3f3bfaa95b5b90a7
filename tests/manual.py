"""The manual's Python examples, which tests run as they are written but for models and ports."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

URL = "http://127.0.0.1:8000"
CHAT = "HuggingFaceTB/SmolLM2-360M-Instruct"


def examples(page, swaps=None):
    """All of a page's, as one program. `swaps` maps text that must be there to its stand-in."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    for text, stand_in in (swaps or {}).items():
        assert text in code
        code = code.replace(text, str(stand_in))
    return code


def printed_by(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True)
