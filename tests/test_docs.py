import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


def test_the_task_examples_run():
    printed = subprocess.check_output([sys.executable, "-c", examples("docs/tasks.md")], text=True)
    assert printed == "2\n[3, 3, 3]\n2\n[4, 7]\n2\n"


def test_the_deployment_examples_run():
    program = examples("docs/deployments.md")
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "384\n6\n"


def test_the_migration_examples_run():
    printed = subprocess.check_output(
        [sys.executable, "-c", examples("docs/migrating.md")], text=True
    )
    assert printed == "[0, 1, 4, 9]\nHello, harbour\n"


def test_the_python_examples_run(real_model, capsys):
    exec(examples("docs/python.md"), {})
    printed = capsys.readouterr().out
    assert "Paris" in printed
    assert printed.endswith("COMPLETED\n")
