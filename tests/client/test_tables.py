import csv
import io
import json
from math import inf, nan

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.client.batch.records import PromptTemplate
from headway.client.batch.sources import PromptOptions, RecordFile, RequestFile
from headway.exceptions import InvalidRequest
from headway.jobs.input import read_requests
from tests.jobs.batches import as_file, request

CLEAN = 'id,text\n1,"Tides, and\nthe ""moon"""\n2,é\u2028{id}\n'
TEXTS = ['Tides, and\nthe "moon"', "é\u2028{id}"]
PLAIN = PromptOptions("{text}", None, None, None)


def texts(tmp_path, content, name="in.csv", encoding=None, is_quoted=None):
    (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    file, _ = RecordFile(path, encoding, PLAIN, is_quoted).requests(None, tmp_path)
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
        CLEAN.replace(',"', ', "'),
        CLEAN + "ID,Text\n",
        json.dumps([{"text": text} for text in TEXTS], indent=2),
    ],
    ids=[
        *("clean", "bom", "utf-16", "cr", "semicolons", "tabs", "titled", "json"),
        *("typed", "joined", "list"),
    ],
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
        ('[\n{"text": "a"},\n{"body": "b"}]', "line 3: the template's {text}"),
        ('[{"text": "a"}]\n[{"text": "b"}]', "line 2: the file is not one JSON list"),
        ('{"text": {"0": "a", "1": "b"}}', "line 1: this may be a whole table.*lines=True"),
        ('id, text\n7, "a\n3, b"\n5, c\n', "line 2: a quote opens here"),
        ("id,text\n1,a\ntext,id\nb,2\n", "line 3: the header is here again"),
        ("id,text,note\n1,Tides, and more,\n", "line 2: the row has 4 cells"),
        ("id,text,\n1,Tides, and more\n", "line 2: the row has 3 cells, and the header 2"),
        ("custom_id,text,custom_id\na,b,c\n", "{custom_id} must name exactly one column"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, content, cause):
    with pytest.raises(InvalidRequest, match=cause):
        texts(tmp_path, content)


@pytest.mark.parametrize(
    "content",
    [
        "id,body\n1,a\n2,text\n3,c\n",
        "id,body\n\n1,text\n\n2,c\n",
        ",body\n0,text\n1,c\n",
        "body\na\ntext\nc\n",
        "body\ntext, and more\nc\n",
        "id,tags\n1,a;text;b\n2,c;d;e\n",
        'id,body\n1,"a\ntext\nb"\n2,c\n',
        "Reviews\nid,body\n1,text\n2,c\n",
    ],
)
def test_a_record_that_holds_the_fields_name_is_not_taken_for_the_header(tmp_path, content):
    with pytest.raises(InvalidRequest, match=r"line 1: the template's \{text} is not among"):
        texts(tmp_path, content)


def test_lines_that_are_left_out_as_a_title_are_mentioned(tmp_path):
    (path := tmp_path / "in.csv").write_text("Reviews\nid,text\n1,a\n")
    assert "line 2; the lines above it are left out" in RecordFile(path, None, PLAIN).notice


def joined(ids, cells, delimiter):
    rows = [("id", "text"), *zip(ids, cells, strict=True)]
    return "".join(f"{id}{delimiter}{cell}\n" for id, cell in rows)


@pytest.mark.parametrize("delimiter", "\t|,")
@pytest.mark.parametrize(
    ("ids", "cells"),
    [
        (range(4), ['"Best ever', "fine", 'so they say"', "last"]),
        (range(8, 12), ["first", '"Best ever', "fine", 'so they say"']),
        (["r7", "r9", "r25", "r40"], ['"Best ever', "fine", 'so they say"', "last"]),
    ],
)
def test_lines_inside_quotes_are_rows_if_their_ids_fit_in(tmp_path, delimiter, ids, cells):
    assert texts(tmp_path, joined(ids, cells, delimiter)) == cells


@pytest.mark.parametrize(
    ("delimiter", "cells"),
    [
        (",", ["Bought in\n2024, and still fine"]),
        (",", ["It cost\n5,000 dollars", "fine"]),
        (",", ["fine", "Sales\n2020,5\n2021,7"]),
        ("\t", ["def one():\n\treturn 1", "fine"]),
        ("\t", ["def one():\n\treturn 1\none()"]),
        ("\t", ["fine", "Sales\n2020\t5\n2021\t7"]),
    ],
)
def test_a_cell_of_several_lines_that_only_look_like_rows_is_one_cell(tmp_path, delimiter, cells):
    writer = csv.writer(content := io.StringIO(), delimiter=delimiter)
    writer.writerows([("id", "text"), *enumerate(cells, 1)])
    assert texts(tmp_path, content.getvalue()) == cells


@pytest.mark.parametrize("delimiter", "\t|,")
@pytest.mark.parametrize("ids", ["7395", "1112"])
def test_a_quote_that_may_enclose_other_rows_is_never_guessed(tmp_path, delimiter, ids):
    cells = ['"Best ever', "fine", 'so they say"', "last"]
    content = joined(ids, cells, delimiter)
    with pytest.raises(InvalidRequest, match=r"line 2: .* closes on line 4.*--quoting none"):
        texts(tmp_path, content)
    assert texts(tmp_path, content, is_quoted=False) == cells
    assert len(texts(tmp_path, content, is_quoted=True)) == 2


@pytest.mark.parametrize(
    "cells",
    [
        ['"Best ever', 'a 5" nail, and more', 'so they say"', "last"],
        ['"Best ever', 'so they say"', 'a 5" nail'],
        ['"Hi," he said', "  indented"],
        ['"Never closed', "fine"],
        ['"Best ever"', "it is fine"],
    ],
)
@pytest.mark.parametrize("start", ["", "1\t"], ids=["one column", "two"])
def test_quotes_are_text_in_a_file_that_was_only_joined_with_tabs(tmp_path, cells, start):
    content = "".join(f"{start}{cell}\n" for cell in ["text", *cells])
    assert texts(tmp_path, content, "in.tsv") == cells


@given(
    st.lists(st.text('a1 ,;|"\t\n', min_size=1).filter(str.strip), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_read_exactly_or_asked_about(
    tmp_path_factory, cells, delimiter, quoting
):
    writer = csv.writer(content := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([("id", "text"), *enumerate(cells)])
    folder = tmp_path_factory.mktemp("written")
    try:
        read = texts(folder, content.getvalue())
    except InvalidRequest as error:
        read = "--quoting csv" in str(error) and texts(folder, content.getvalue(), is_quoted=True)
    assert read == cells


def test_a_record_keeps_the_cells_of_repeated_and_unnamed_columns(tmp_path):
    (path := tmp_path / "in.csv").write_text(",text,tag,tag,\n0,a,b,c,d\n")
    (records := RecordFile(path, None, PLAIN)).requests(None, tmp_path)
    (line,) = records.annotated([b'{"id":1}'], tmp_path)
    kept = {"text": "a", "tag": "b", "tag (column 4)": "c", "(column 5)": "d"}
    assert json.loads(line)["input"] == kept


def test_nan_is_a_missing_value(tmp_path):
    lines = [{"custom_id": nan, "text": nan, "scores": [nan, inf]}, {"text": "NaN"}]
    assert texts(tmp_path, as_file(lines), "in.jsonl") == ["", "NaN"]
    records = RecordFile(tmp_path / "in.jsonl", None, PLAIN)
    first, _ = records.annotated([b'{"id":1}'] * 2, tmp_path)
    kept = {"custom_id": None, "text": None, "scores": [None, "Infinity"]}
    assert json.loads(first)["input"] == kept

    (path := tmp_path / "requests.jsonl").write_bytes(as_file([request("a", temperature=nan)]))
    assert [entry.body["temperature"] for entry in read_requests(path, None)] == [None]


def test_a_record_whose_id_is_null_has_its_position(tmp_path):
    (path := tmp_path / "in.jsonl").write_text('{"custom_id": null, "text": "a"}\n' * 2)
    file, _ = RecordFile(path, None, PLAIN).requests(None, tmp_path)
    assert [json.loads(line)["custom_id"] for line in file.read_bytes().splitlines()] == ["1", "2"]


def test_an_encoding_can_be_given(tmp_path):
    assert texts(tmp_path, "text\ncafé\n".encode("cp1252"), encoding="cp1252") == ["café"]


def test_results_get_the_records_that_were_sent_though_the_file_has_changed(tmp_path):
    (path := tmp_path / "in.csv").write_text("text\ntides\nmoon\n")
    records = RecordFile(path, None, PLAIN)
    records.requests(None, tmp_path)
    path.write_text("text\nmoon\n")
    written = records.annotated([b'{"id":1}', b'{"id":2}'], tmp_path)
    assert [json.loads(line)["input"]["text"] for line in written] == ["tides", "moon"]


def test_a_repeated_id_among_requests_shows_before_a_model_loads(tmp_path):
    (path := tmp_path / "in.jsonl").write_bytes(as_file([request("a")] * 2))
    with pytest.raises(InvalidRequest, match="line 2: the custom_id 'a' is also on line 1"):
        RequestFile(path)


def test_a_template_takes_fields_as_text():
    template = PromptTemplate('{{"of": {first name}}} {tags} {none}{0.__class__}')
    record = {"first name": "{tags}", "tags": ["é"], "none": None, "0.__class__": "!"}
    assert template.fill(record) == '{"of": {tags}} ["é"] !'
