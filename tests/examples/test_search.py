import shutil
from pathlib import Path

import pytest

from tests.server.process import serving_all

pytestmark = pytest.mark.real_model

APP = Path(__file__).parents[2] / "examples" / "search" / "app.py"
DOCUMENTS = {
    "sea/tides.md": b"Tides are caused by the gravity of the Moon, which pulls on the oceans.",
    "bread.txt": b"Bread rises because yeast turns sugar into carbon dioxide.",
    "coffee.txt": "The café on the square opens at seven.".encode("latin-1"),
    "long.rst": b"Nothing happened that day. " * 60 + b"The spare key is under the flowerpot.",
    "empty.md": b"",
    "photo.png": b"\x89PNG",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("search") / "documents"


def write_documents(folder):
    for name, content in DOCUMENTS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@pytest.fixture(scope="module")
def http(folder, real_model):
    write_documents(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCUMENTS", str(folder))
        patch.setenv("CHAT_MODEL", real_model)
        with serving_all(f"{APP}:app") as server:
            yield server.http


@pytest.fixture
def emptied(http, folder):
    shutil.rmtree(folder)
    folder.mkdir()
    yield folder
    shutil.rmtree(folder)
    write_documents(folder)
    assert http.post("/index").json() == {"documents": 5, "passages": 6}


def best(http, question):
    return http.get("/search", params={"q": question}).json()[0]


@pytest.mark.parametrize(
    ("question", "source", "words"),
    [
        ("Why does the sea rise and fall?", "sea/tides.md", "Moon"),
        ("When can I get a coffee?", "coffee.txt", "seven"),
        ("Where is the key?", "long.rst", "flowerpot"),
    ],
)
def test_the_right_passage_is_found(http, question, source, words):
    found = best(http, question)
    assert found["source"] == source
    assert words in found["text"]


def test_an_answer_streams_and_names_its_sources(http):
    reply = http.get("/ask", params={"q": "What causes tides?"})
    assert reply.headers["transfer-encoding"] == "chunked"
    answer, sources = reply.text.split("Sources: ")
    assert "Moon" in answer
    assert sources.startswith("sea/tides.md")


def test_the_old_index_answers_until_the_folder_is_read_again(http, emptied):
    (emptied / "bees.md").write_text("Bees make honey from nectar.")
    assert best(http, "What causes tides?")["source"] == "sea/tides.md"
    assert http.post("/index").json() == {"documents": 1, "passages": 1}
    assert best(http, "What causes tides?")["source"] == "bees.md"


@pytest.mark.usefixtures("emptied")
def test_an_empty_index_says_what_to_do(http):
    assert http.post("/index").json() == {"documents": 0, "passages": 0}
    reply = http.get("/ask", params={"q": "What causes tides?"})
    assert reply.status_code == 404
    assert "POST /index" in reply.json()["detail"]
