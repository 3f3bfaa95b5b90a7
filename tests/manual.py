"""The manual's Python examples, which tests run as they are written but for models and ports."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]

URL = "http://127.0.0.1:8000"
CHAT = "HuggingFaceTB/SmolLM2-360M-Instruct"


def examples(page, swaps=None, section=None):
    """A page's or a section's examples as one program. Each key of `swaps` must occur in it."""
    text = (ROOT / page).read_text()
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    for old, new in (swaps or {}).items():
        assert old in code
        code = code.replace(old, str(new))
    return code


def printed_by(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True)
