"""Downloads, through the real client, from a hub of one model on this machine."""

import hashlib
import json
import shutil
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, errors, hf_hub_download

from headway.checkpoints import Checkpoint, EncoderCheckpoint, is_encoder
from headway.exceptions import CheckpointError
from tests.published import qwen3_5
from tests.tiny import CHATML, update_json, write_checkpoint
from tests.tiny_gguf import convert

NAME = "acme/tiny"
COMMIT = "c0ffee00" * 5
LAST_SHARD = "model-00002-of-00002.safetensors"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.requests: list[tuple[str, str]] = []
        self.errors: dict[str, tuple[int, str]] = {}
        """By file name, a status and an error code to answer with."""

    @property
    def downloads(self) -> list[str]:
        fetched = [path for method, path in self.requests if method == "GET"]
        return [Path(path).name for path in fetched if "/resolve/" in path]

    def route(self, path: str) -> tuple[int, str, bytes]:
        """A status, an error code and a body."""
        if path.startswith(f"/api/models/{NAME}/tree/"):
            listing = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": COMMIT}
                for file in self.folder.rglob("*.*")
                if (name := file.relative_to(self.folder).as_posix())
            ]
            return 200, "", json.dumps(listing).encode()
        if path.startswith(f"/api/models/{NAME}"):
            return 200, "", json.dumps({"id": NAME, "sha": COMMIT}).encode()
        if not path.startswith(f"/{NAME}/resolve/"):
            return 404, "RepoNotFound", b""
        file = self.folder.joinpath(*Path(path).parts[5:])
        if file.name in self.errors:
            return *self.errors[file.name], b""
        # Like some mirrors, and unlike the hub itself, this gives no code for an absent file.
        return (200, "", file.read_bytes()) if file.is_file() else (404, "", b"")


class Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_HEAD(self) -> None:
        self.answer()

    def do_GET(self) -> None:
        self.wfile.write(self.answer())

    def answer(self) -> bytes:
        path = urlsplit(self.path).path
        self.server.requests.append((self.command, path))
        status, code, body = self.server.route(path)
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_: object) -> None:
        """Keeps the test's output clean."""


@pytest.fixture
def hub(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Hub]:
    with Hub(write_checkpoint(tmp_path / "hub", shards=2)) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_only_the_needed_files_are_downloaded(hub):
    needed = sorted(path.name for path in hub.folder.iterdir())
    (hub.folder / "pytorch_model.bin").write_bytes(b"unwanted")

    checkpoint = Checkpoint.open(NAME)

    assert sorted(hub.downloads) == needed
    assert checkpoint.name == NAME
    assert (checkpoint.weights.head() == Checkpoint.open(hub.folder).weights.head()).all()


def test_a_shard_with_only_a_vision_tower_and_a_draft_head_is_downloaded_only_to_draft(hub):
    shutil.rmtree(hub.folder)
    index = qwen3_5.DENSE.write(hub.folder, shards=2) / "model.safetensors.index.json"
    files = json.loads(index.read_bytes())["weight_map"]
    unused = {name: "rest.safetensors" for name in files if name.startswith(("mtp", "model.vis"))}
    update_json(index, weight_map=files | unused)
    (hub.folder / "rest.safetensors").write_bytes(b"unwanted")

    Checkpoint.open(NAME)

    assert unused
    assert LAST_SHARD in hub.downloads
    assert "rest.safetensors" not in hub.downloads
    assert Checkpoint.open(NAME, range(1)).with_draft_head().weights.model.draft_head
    assert "rest.safetensors" not in hub.downloads
    assert not Checkpoint.open(NAME).with_draft_head().spec.draft_head  # the shard is damaged
    assert "rest.safetensors" in hub.downloads


def test_a_cached_model_opens_without_the_network(hub):
    first = Checkpoint.open(NAME)
    hub.requests.clear()

    assert Checkpoint.open(NAME).spec == first.spec
    assert hub.requests == []


def test_a_half_finished_download_is_completed(hub, refusal):
    hub.errors[LAST_SHARD] = (403, "")
    assert f"HTTP 403 for {LAST_SHARD}" in refusal(NAME)
    hub.errors.clear()
    hub.requests.clear()

    Checkpoint.open(NAME)

    assert hub.downloads == [LAST_SHARD]


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, refusal):
    update_json(hub.folder / "config.json", model_type="mamba")
    assert "mamba" in refusal(NAME)
    assert hub.downloads == ["config.json"]


def test_an_unknown_name_is_explained(hub, refusal):
    assert "no such model on the hub" in refusal("acme/absent")
    assert "no such model on the hub" in refusal("acme/a--b")


def test_a_gated_model_is_explained(hub, refusal):
    hub.errors["config.json"] = (401, "GatedRepo")
    assert "gated" in refusal(NAME)


def test_a_repository_in_another_format_is_explained(hub, refusal):
    (hub.folder / "config.json").unlink()
    assert "the hub has no config.json" in refusal(NAME)


def test_being_offline_is_explained(hub, refusal, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "the hub cannot be reached" in refusal(NAME)


def test_a_cache_without_a_list_of_files_is_enough_offline(hub, monkeypatch, tmp_path):
    Checkpoint.open(NAME)
    (listing,) = (tmp_path / "cache").glob("*/trees/*")
    listing.unlink()
    # Under another path, since the client also remembers listings in memory.
    moved = (tmp_path / "cache").rename(tmp_path / "moved")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(moved))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    assert Checkpoint.open(NAME).chat_template is not None


def fetch_all_but(hub, *absent):
    """As another program does it: a file at a time, which leaves no list of the files."""
    for path in hub.folder.rglob("*.*"):
        if (name := path.relative_to(hub.folder).as_posix()) not in absent:
            hf_hub_download(NAME, name)


def ask_in_vain(hub, *names):
    """The hub itself tells that a file is absent, which the client notes in the cache."""
    for name in names:
        hub.errors[name] = (404, "EntryNotFound")
        with pytest.raises(errors.EntryNotFoundError):
            hf_hub_download(NAME, name)


@pytest.fixture
def embedder_hub(hub, tiny_embedder):
    shutil.rmtree(hub.folder)
    shutil.copytree(tiny_embedder, hub.folder)
    (hub.folder / "config_sentence_transformers.json").write_text("{}")
    return hub


@pytest.mark.parametrize(
    "name",
    [
        "modules.json",
        "1_Pooling/config.json",
        "sentence_bert_config.json",
        "config_sentence_transformers.json",
        "tokenizer_config.json",
    ],
)
def test_an_embedder_that_lacks_a_file_is_refused_offline_and_completed_online(
    embedder_hub, monkeypatch, name
):
    fetch_all_but(embedder_hub, name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=f"the cache has no {name}"):
        EncoderCheckpoint.open(NAME)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    completed, whole = map(EncoderCheckpoint.open, (NAME, embedder_hub.folder))
    assert (completed.head, completed.text) == (whole.head, whole.text)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert EncoderCheckpoint.open(NAME).head == whole.head


@pytest.mark.parametrize(
    "name", ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"]
)
def test_a_language_model_that_lacks_a_file_is_refused_offline(hub, refusal, monkeypatch, name):
    (hub.folder / "chat_template.jinja").write_text(CHATML)
    update_json(hub.folder / "tokenizer_config.json", chat_template=None)
    fetch_all_but(hub, name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    assert not is_encoder(NAME)
    assert f"the cache has no {name}" in (line := refusal(NAME))
    assert Checkpoint.open(line.rpartition(" ")[2]).spec.head


def test_a_file_that_the_hub_is_known_to_lack_is_not_missed_offline(hub, monkeypatch):
    (hub.folder / "generation_config.json").unlink()
    fetch_all_but(hub)
    ask_in_vain(hub, "generation_config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    assert Checkpoint.open(NAME).generation == Checkpoint.open(hub.folder).generation


def test_a_reranker_that_is_known_to_lack_modules_misses_no_settings(
    hub, tiny_reranker, monkeypatch
):
    shutil.rmtree(hub.folder)
    shutil.copytree(tiny_reranker, hub.folder)
    fetch_all_but(hub, "sentence_bert_config.json")
    ask_in_vain(hub, "modules.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    assert EncoderCheckpoint.open(NAME).kind == "reranker"


@pytest.mark.parametrize("kind", ["model", "embedder", "reranker", "causal_embedder"])
def test_a_cache_that_lacks_only_supplements_opens_offline(hub, request, monkeypatch, caplog, kind):
    shutil.rmtree(hub.folder)
    shutil.copytree(request.getfixturevalue(f"tiny_{kind}"), hub.folder)
    (hub.folder / "additional_chat_templates").mkdir()
    supplements = {
        "special_tokens_map.json": "{}",
        "added_tokens.json": "{}",
        "additional_chat_templates/tool_use.jinja": CHATML,
    }
    for name, text in {**supplements, "chat_template.jinja": CHATML}.items():
        (hub.folder / name).write_text(text)
    open_model = Checkpoint.open if kind == "model" else EncoderCheckpoint.open
    open_model(NAME)
    (snapshot,) = Path(constants.HF_HUB_CACHE).glob("*/snapshots/*")
    for name in supplements:
        (snapshot / name).unlink(missing_ok=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    open_model(NAME)

    assert "opens without its special_tokens_map.json" in caplog.text


def test_a_first_download_does_not_pass_over_a_supplement(hub, refusal):
    (hub.folder / "added_tokens.json").write_text("{}")
    hub.errors["added_tokens.json"] = (403, "")
    assert "HTTP 403 for added_tokens.json" in refusal(NAME)


def test_a_causal_embedder_is_not_taken_for_a_language_model_offline(
    hub, tiny_causal_embedder, refusal, monkeypatch
):
    shutil.rmtree(hub.folder)
    shutil.copytree(tiny_causal_embedder, hub.folder)
    update_json(
        hub.folder / "config.json", architectures=["Qwen3ForCausalLM"], tie_word_embeddings=True
    )
    (hub.folder / "generation_config.json").write_text("{}")
    fetch_all_but(hub, "modules.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    assert "the cache has no modules.json" in refusal(NAME)


def test_a_multimodal_model_that_another_program_fetched_opens_offline(hub, monkeypatch):
    shutil.rmtree(hub.folder)
    qwen3_5.DENSE.write(hub.folder)
    (hub.folder / "generation_config.json").write_text("{}")
    fetch_all_but(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    assert Checkpoint.open(NAME).spec == Checkpoint.open(hub.folder).spec


@pytest.fixture
def gguf_hub(hub, tiny_model):
    """Whole and split files, in folders too, and some that hold no model."""
    contents = convert(tiny_model)
    shutil.rmtree(hub.folder)
    (hub.folder / "BF16").mkdir(parents=True)
    contents.stored_as("BF16").write(hub.folder / "BF16/tiny-BF16.gguf", split_max_tensors=20)
    contents.stored_as("Q8_0").write(hub.folder / "tiny.q8_0.gguf")
    contents.stored_as("Q8_0").write(hub.folder / "tiny.q8_0.gguf", split_max_tensors=20)
    (hub.folder / "MTP").mkdir()
    sidecars = "mmproj-F16", "mtp-tiny-Q8_0", "MTP/tiny-Q8_0-MTP"
    for name in (
        *sidecars,
        "tiny-IQ2_M",
        "tiny-MXFP4_MOE",
        "tiny-UD-Q4_K_XL",
        "a-Q4_0",
        "b-Q4_0-imat",
    ):
        (hub.folder / f"{name}.gguf").write_bytes(b"unwanted")
    return hub


TAGS = "BF16, IQ2_M, MXFP4_MOE, Q4_K_XL, Q8_0, a-Q4_0.gguf, b-Q4_0-imat.gguf"


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("Q8_0", ["tiny.q8_0.gguf"]),
        ("tiny.q8_0.gguf", ["tiny.q8_0.gguf"]),
        ("bf16", ["tiny-BF16-00001-of-00002.gguf", "tiny-BF16-00002-of-00002.gguf"]),
    ],
)
def test_a_tag_fetches_its_own_files_and_then_needs_no_network(gguf_hub, tag, files):
    assert Checkpoint.open(f"{NAME}:{tag}").name == f"{NAME}:{tag}"
    assert gguf_hub.downloads == files
    gguf_hub.requests.clear()

    assert Checkpoint.open(f"{NAME}:{tag}").spec.head
    assert gguf_hub.requests == []


@pytest.mark.parametrize(
    ("tag", "cause"),
    [
        ("F16", f"no GGUF file for F16; choose from {TAGS}"),
        ("Q4_K", "no GGUF file for Q4_K;"),
        ("Q4_0", "put one after the colon: a-Q4_0.gguf, b-Q4_0-imat.gguf"),
        ("IQ2_M", "the quantisation IQ2_M is not supported"),
    ],
)
def test_a_tag_that_will_not_do_is_refused_before_any_download(gguf_hub, refusal, tag, cause):
    assert cause in refusal(f"{NAME}:{tag}")
    assert gguf_hub.downloads == []


@pytest.mark.parametrize("has_config", [False, True])
def test_a_repository_of_gguf_files_needs_a_tag(gguf_hub, refusal, has_config):
    if has_config:
        (gguf_hub.folder / "config.json").write_text('{"model_type": "llama"}')
    for _ in ("from the hub", "from the cache"):
        assert f"give {NAME}:TAG with one of {TAGS}" in refusal(NAME)


def test_a_tag_needs_a_repository_of_gguf_files(hub, refusal):
    assert "no GGUF file; leave out :Q8_0" in refusal(f"{NAME}:Q8_0")
    assert "no such model on the hub" in refusal("acme/absent:Q8_0")


def test_a_file_that_another_program_fetched_is_found_offline(gguf_hub, refusal, monkeypatch):
    hf_hub_download(NAME, "tiny.q8_0.gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    assert Checkpoint.open(f"{NAME}:Q8_0").weights.is_quantised
    assert "the cache has no BF16 and the hub cannot be reached" in refusal(f"{NAME}:BF16")
