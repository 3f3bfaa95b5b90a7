import json

import pytest

from headway.exceptions import InvalidRequest
from headway.jobs.command.sources import Prompting, Records, Requests
from headway.jobs.command.template import Template
from tests.jobs.batches import as_file, request

CLEAN = 'id,text\n1,"Tides, and\nthe ""moon"""\n2,é\u2028{id}\n'
TEXTS = ['Tides, and\nthe "moon"', "é\u2028{id}"]
PLAIN = Prompting("{text}", None, None, None)


def texts(tmp_path, content, name="in.csv", encoding=None):
    (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    file, _ = Records(path, encoding, PLAIN).requests(None, tmp_path)
    requests = map(json.loads, file.read_bytes().splitlines())
    return [each["body"]["messages"][0]["content"] for each in requests]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("Tides;", "Tides,"),
        CLEAN.replace(",", "\t").replace("Tides\t", "Tides,"),
        "\nReviews, 2026\n,\n" + CLEAN.replace("id,text", "ID, Text ,") + ",\n\n",
        '{"text": "Tides, and\\nthe \\"moon\\""}\r\n\r\n{"id": 2, "text": "é\u2028{id}"}',
    ],
    ids=["clean", "bom", "utf-16", "cr", "semicolons", "tabs", "titled", "json"],
)
def test_records_read_alike_however_they_were_saved(tmp_path, content):
    assert texts(tmp_path, content) == TEXTS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,body\n1,a\n", r"line 1: the template's {text} is not among \['id', 'body'\]"),
        ("text,text\na,b\n", "exactly one column"),
        ("text\nfine\nTides, and more\n", "line 3: the row has 2 cells, and the header 1"),
        ("id,text\n1\n", "line 2: the row has 1 cells"),
        ('text\nfine\n"open\nrest\n', "line 3: a quote"),
        ("text\ncafé\n".encode("cp1252"), "line 2: the text is not UTF-8.*--encoding"),
        ("custom_id,text\na,x\na,y\n", "line 3: the custom_id 'a' is also on line 2"),
        ("text\n", "no records"),
        ('{"text": "a"}\n{"body": "b"}\n', "line 2: the template's {text}"),
        ('{\n"text": "a"\n}\n', "line 1: each line must hold one whole JSON object"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, content, cause):
    with pytest.raises(InvalidRequest, match=cause):
        texts(tmp_path, content)


def test_a_record_whose_id_is_null_has_its_position(tmp_path):
    (path := tmp_path / "in.jsonl").write_text('{"custom_id": null, "text": "a"}\n' * 2)
    file, _ = Records(path, None, PLAIN).requests(None, tmp_path)
    assert [json.loads(line)["custom_id"] for line in file.read_bytes().splitlines()] == ["1", "2"]


def test_an_encoding_can_be_given(tmp_path):
    assert texts(tmp_path, "text\ncafé\n".encode("cp1252"), encoding="cp1252") == ["café"]


def test_results_get_the_records_that_were_sent_though_the_file_has_changed(tmp_path):
    (path := tmp_path / "in.csv").write_text("text\ntides\nmoon\n")
    records = Records(path, None, PLAIN)
    records.requests(None, tmp_path)
    path.write_text("text\nmoon\n")
    written = records.annotated([b'{"id":1}', b'{"id":2}'], tmp_path)
    assert [json.loads(line)["input"]["text"] for line in written] == ["tides", "moon"]


def test_a_repeated_id_among_requests_shows_before_a_model_loads(tmp_path):
    (path := tmp_path / "in.jsonl").write_bytes(as_file([request("a")] * 2))
    with pytest.raises(InvalidRequest, match="line 2: the custom_id 'a' is also on line 1"):
        Requests(path)


def test_a_template_takes_fields_as_text():
    template = Template('{{"of": {first name}}} {tags} {none}{0.__class__}')
    record = {"first name": "{tags}", "tags": ["é"], "none": None, "0.__class__": "!"}
    assert template.fill(record) == '{"of": {tags}} ["é"] !'
