import pickle
import re
from pathlib import Path

import pytest

from headway.exceptions import InvalidRequest
from headway.server.keys import OPERATOR, ApiKeys, Principal, read_key_file

GOOD = '[[keys]]\nkey = "sesame"\ntenant = "acme"\n'
SECOND = GOOD + '[[keys]]\nkey = "sesame2"\ntenant = "b"\n'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "keys.toml"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_manuals_example_is_read(path, encoding, newline):
    page = (Path(__file__).parents[2] / "docs/guide/operations.md").read_text()
    path.write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1], encoding, newline=newline)
    assert list(read_key_file(path).values()) == [
        Principal("operations", admin=True),
        Principal("search", priority=-10),
        Principal("research", priority=10, best_priority=0),
    ]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (None, "No such file"),
        ("", "it has no keys"),
        (GOOD.encode("utf-16"), "not UTF-8"),
        ("sesame\n", "line 1, column 7: Expected '='"),
        ("[[keys]]\nkey = sesame\n", "line 2, column 7: Invalid value; use straight quotes"),
        ("[sesame]\n[sesame]\n", "line 2, column 8: Cannot declare a table twice"),
        ("keys = [{sesame = 1, sesame = 2}]", "Duplicate inline table key"),
        (GOOD + 'key = "sesame2"\n', "starts with the line [[keys]]"),
        ('sesame = "acme"\n' + GOOD, "something outside the [[keys]] tables"),
        ('[keys]\nsesame = "acme"', "keys is not a list of tables"),
        ('keys = ["sesame"]', "keys is not a list of tables"),
        (GOOD + GOOD, "in entry 2, its key is also that of entry 1"),
        (GOOD + '[[keys]]\nkey = "sesame2"', "in entry 2, tenant is missing"),
        (GOOD + '[[keys]]\ntenant = "sesame"', "in entry 2, key is missing"),
        (GOOD.replace('"sesame"', '"sesame "'), "in entry 1, key must be"),
        (GOOD.replace('"sesame"', '""'), "in entry 1, key must be"),
        (GOOD.replace('"sesame"', "1234"), "in entry 1, key must be"),
        (GOOD.replace('"acme"', '"sesame "'), "in entry 1, tenant must be"),
        (GOOD.replace('"acme"', '""'), "in entry 1, tenant must be"),
        (SECOND + "sesame = 1", "in entry 2, a field is unknown"),
        (SECOND + "best-priority = 1", "in entry 2, best_priority is misspelt"),
        (SECOND + 'admin = "false"', "in entry 2, admin must be true or false"),
        (SECOND + 'priority = "sesame"', "in entry 2, priority must be a finite number"),
        (SECOND + "best_priority = nan", "in entry 2, best_priority must be a finite number"),
        (SECOND + "priority = 0\nbest_priority = 1", "in entry 2, priority is better than"),
    ],
)
def test_a_bad_file_is_one_line_that_has_the_cause_and_no_key(path, content, says):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InvalidRequest, match=re.escape(says)) as refusal:
        read_key_file(path)
    assert str(path) in str(refusal.value)
    assert not re.search("sesame|1234|\n", str(refusal.value).replace(str(path), ""))


def test_an_api_key_is_an_admins_unless_the_file_limits_it(path):
    path.write_text(GOOD)
    keys = ApiKeys("root", path)
    found = [keys.authenticate(key) for key in (b"root", b"sesame", b"sesam", b"sesame2", b"")]
    assert found == [OPERATOR, Principal("acme"), None, None, None]
    assert ApiKeys("sesame", path).authenticate(b"sesame") == Principal("acme")
    assert b"sesame" not in pickle.dumps(keys)
