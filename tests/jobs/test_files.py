import socket
from dataclasses import replace

import httpx
import openai
import pytest
from openai.types import FileObject

from headway.jobs.records import File, new_file_id
from headway.jobs.store import store_for
from headway.protocols.openai.batches import FilesQuery
from tests.runtime.conftest import eventually


@pytest.mark.parametrize("content", [b"", bytes(range(256)) * 5000, b"\r\n--\r\n"], ids=len)
def test_any_bytes_come_back_until_they_are_deleted(server, data_dir, content):
    files = server.openai.files
    file = files.create(file=("données.bin", content), purpose="user_data")
    FileObject.model_validate(file.to_dict(), strict=True)
    assert (file.bytes, file.filename, file.purpose) == (len(content), "données.bin", "user_data")
    assert files.retrieve(file.id) == file
    assert files.content(file.id).read() == content

    assert files.delete(file.id).deleted
    assert not list(data_dir.rglob(file.id))
    for ask in (files.retrieve, files.content, files.delete):
        with pytest.raises(openai.NotFoundError, match="there is no file"):
            ask(file.id)


@pytest.mark.parametrize("name", ["../../escaped", "/tmp/escaped", "headway.sqlite", "a" * 300])
def test_a_name_never_becomes_a_path(server, data_dir, name):
    before = set(data_dir.parent.rglob("*"))
    file = server.openai.files.create(file=(name, b"x"), purpose="batch")
    assert file.filename == name
    assert set(data_dir.parent.rglob("*")) - before == {data_dir / "files" / file.id}


def test_a_list_pages_either_way_also_while_it_is_deleted(server):
    files = server.openai.files
    made = [files.create(file=(f"{n}", b"x"), purpose="vision").id for n in range(5)]
    assert [file.id for file in files.list(purpose="vision", limit=2, order="asc")] == made
    assert [files.delete(file.id).id for file in files.list(purpose="vision", limit=2)] == made[
        ::-1
    ]
    assert not files.list(purpose="vision").data


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"json": {}}, "multipart/form-data"),
        ({"files": {"file": b"x"}}, "purpose is required"),
        ({"files": {"file": b"x"}, "data": {"purpose": "fun"}}, "purpose must be"),
        ({"files": {"purpose": (None, "batch")}}, "file is required"),
        ({"files": [("file", b"x"), ("file", b"y")]}, "one file at a time"),
        ({"files": {"other": b"x" * 20_000}}, "16 KiB"),
        (
            {"content": b"junk", "headers": {"content-type": "multipart/form-data; boundary=b"}},
            "form",
        ),
    ],
)
def test_a_faulty_upload_is_named_and_leaves_nothing(server, data_dir, arguments, cause):
    before = set(data_dir.glob("files/*"))
    reply = server.http.post("/v1/files", **arguments)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]
    assert set(data_dir.glob("files/*")) == before


def test_an_upload_that_is_cut_off_leaves_nothing(server, data_dir):
    before = set(data_dir.glob("files/*"))
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(
            b"POST /v1/files HTTP/1.1\r\nContent-Type: multipart/form-data; boundary=b\r\n"
            b"Content-Length: 999\r\n\r\n--b\r\n"
        )
        eventually(lambda: set(data_dir.glob("files/*")) != before)
    assert eventually(lambda: set(data_dir.glob("files/*")) == before)


@pytest.mark.parametrize("query", ["limit=0", "limit=x", "order=up", "after=file-none"])
def test_a_faulty_query_is_named(server, query):
    error = server.http.get(f"/v1/files?{query}").json()["error"]
    assert error["param"] == query.partition("=")[0]


def test_a_lifetime_is_kept(server):
    lifetime = {"anchor": "created_at", "seconds": 3600}
    file = server.openai.files.create(file=b"x", purpose="batch", expires_after=lifetime)
    assert file.expires_at == file.created_at + 3600


def test_a_tenant_sees_only_its_own_files_that_have_not_expired(tmp_path):
    store = store_for(tmp_path, 0)
    own = File(id=new_file_id(), tenant="a", filename="", purpose="batch", bytes=0)
    old = replace(own, id=new_file_id(), created_at=1, lifetime=3600)
    for file in (own, old, replace(own, id=new_file_id(), tenant="b")):
        store.folder.content(file.id).touch()
        store.add_file(file)
    assert store.files("a", FilesQuery()).items == [own]
    assert not store.folder.content(old.id).exists()
    store.close()
