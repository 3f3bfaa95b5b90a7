import json
import re

import pytest

from tests.manual import PAGES, ROOT, examples, printed_by


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / path for path in re.findall(r"\]\(([^)#]*)", index.read_text())}
    assert set(PAGES) - listed == {index, *ROOT.glob("*.md")}


@pytest.mark.parametrize("name", ["architecture.md", "engine.md"])
def test_the_internals_name_only_files_and_classes_that_exist(name):
    package = ROOT / "src/headway"
    quoted = re.findall(r"`([^`]+)`", (ROOT / "docs/internals" / name).read_text())
    source = "".join(path.read_text() for path in package.rglob("*.py"))
    classes = {each.split(".")[0] for each in quoted if re.fullmatch(r"[A-Z][\w.]+", each)}
    assert classes - set(re.findall(r"^(?:class )?([A-Z]\w+)", source, re.MULTILINE)) == set()
    paths = [each for each in quoted if re.fullmatch(r"[\w/]+(/|\.py|\.[ch])", each)]
    missing = [each for each in paths if not ((ROOT / each).exists() or any(package.rglob(each)))]
    assert missing == []


def test_every_page_with_python_has_a_test_that_runs_it():
    tests = [path.read_text() for path in (ROOT / "tests").rglob("test_*.py")]
    runners = "".join(text for text in tests if "examples(" in text)
    pages = [str(page.relative_to(ROOT)) for page in PAGES if examples(page)]
    assert [page for page in pages if f'"{page}"' not in runners] == []


def test_the_task_examples_run():
    assert (
        printed_by(examples("docs/guide/tasks.md"))
        == "2\n[3, 3, 3]\n2\n[4, 7]\nquery\n[3, 5]\n2\n2\n"
    )


def test_the_deployment_examples_run(tiny_embedder):
    swaps = {"sentence-transformers/all-MiniLM-L6-v2": tiny_embedder}
    width = json.loads((tiny_embedder / "config.json").read_text())["hidden_size"]
    assert printed_by(examples("docs/guide/deployments.md", swaps)) == f"{width}\nmarée\n6\n"


def test_the_migration_examples_run():
    assert printed_by(examples("docs/guide/migrating.md")) == "[0, 1, 4, 9]\nHello, harbour\n"


def test_the_python_examples_run(tiny_model, capsys):
    swaps = {"HuggingFaceTB/SmolLM2-135M-Instruct": tiny_model}
    exec(examples("docs/guide/python.md", swaps), made := {})
    assert [output.prompt for output in made["outputs"]] == ["The tide", "A harbour is"]
    assert capsys.readouterr().out.endswith("COMPLETED\n")
