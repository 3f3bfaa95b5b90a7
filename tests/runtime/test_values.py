"""Values and errors that Ray cannot carry, or carries with less."""

import asyncio
import dataclasses
import errno
import json
import pickle
import sqlite3
import ssl
import subprocess
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import numpy as np
import psutil
import pydantic
import pytest
from pydantic_core import PydanticCustomError

import headway
from headway.exceptions import RayTaskError
from tests.runtime.conftest import embedded_only, output

call = headway.remote(lambda function, *args: function(*args))

HELPERS = """
    import functools, typing

    P, Metres = typing.ParamSpec("P"), typing.NewType("Metres", int)

    def logged(function):
        def wrapper(*args: P.args, **kwargs: P.kwargs):
            return function(*args, **kwargs)
        return wrapper

    @functools.cache
    def fibonacci(n: Metres):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    @functools.singledispatch
    def describe(value):
        return "thing"

    @describe.register
    def _(value: list):
        return [describe(each) for each in value]

    class Tide:
        @functools.cached_property
        def height(self):
            return object()

        @functools.lru_cache(maxsize=2, typed=True)
        def double(self, number):
            return 2 * number

        @functools.singledispatchmethod
        def kind(self, value):
            return "thing"

        @kind.register
        def _(self, value: int):
            return "number"

        def check(self):
            return self.height is self.height, self.double(2), self.kind(1), self.kind("")

    @headway.remote
    @logged
    def task():
        return fibonacci(80), describe([1, [2]]), Tide().check(), Tide.double.cache_parameters()

    headway.init(address=sys.argv[1])
    print(*headway.get(task.remote()))
    print(*headway.get(headway.remote(Tide).remote().check.remote()))
    print(headway.get(headway.remote(fibonacci).remote(10)))
"""


def test_a_scripts_decorated_helpers_reach_its_workers(runtime, script):
    assert output(script(HELPERS, runtime.address))[-3:] == [
        "23416728348467685 ['thing', ['thing']] (True, 4, 'number', 'thing') "
        "{'maxsize': 2, 'typed': True}",
        "True 4 number thing",
        "55",
    ]


def edit(frame):
    column = frame["x"]
    column.iloc[0] = -5
    frame.loc[0, "x"] = -1
    frame.iat[1, 1] = -2
    frame.at[0, "kind"] = "b"
    frame.loc[1, "text"] = "new"
    frame.loc[0, "maybe"] = None
    frame["y"] *= 2
    return frame.head(2), column.iloc[0]


def make_frame(rows):
    import pandas as pd

    numbers = np.arange(rows)
    kinds = pd.Categorical.from_codes(numbers % 2, ["a", "b"])
    columns = {"x": numbers, "y": numbers + 0.5, "kind": kinds, "text": "old"}
    return pd.DataFrame(columns | {"maybe": pd.array(numbers, "Int64")})


@pytest.mark.parametrize("rows", [3, 100_000])
def test_a_write_to_a_data_frame_changes_a_private_copy(runtime, rows):
    frame, (expected, _) = make_frame(rows), edit(make_frame(rows))
    ref = headway.put(frame)
    reader = headway.get(ref)
    results = headway.get([call.remote(edit, ref), call.remote(edit, frame)])
    for edited, first in [*results, edit(headway.get(ref))]:
        assert edited.equals(expected)
        assert first == -5
    series = headway.get(headway.put({"nested": [frame["y"]]}))["nested"][0]
    series[0] = 7
    assert series[0] == 7
    assert reader.equals(frame)
    assert headway.get(ref).equals(make_frame(rows))


@embedded_only
def test_a_data_frame_is_not_copied_until_it_is_written(runtime):
    frame = headway.get(headway.put(make_frame(100_000)))
    memory = frame["y"].to_numpy()
    while isinstance(memory, np.ndarray):
        memory = memory.base
    assert type(memory.obj).__name__ == "mmap"


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(429)
        self.send_header("Retry-After", "7")
        self.end_headers()
        self.wfile.write(b'{"error": {"message": "busy", "code": "slow_down"}}')

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url():
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def raised(kind, function, *args):
    """What `get` raises, after it has passed through a second task and a plain pickle too."""
    with pytest.raises(kind) as caught:
        headway.get(call.remote(lambda: headway.get(call.remote(function, *args))))
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, RayTaskError)
    assert isinstance(error, kind)
    assert isinstance(error.cause, kind)
    assert "Traceback" in str(error)
    return error


@embedded_only
def test_the_errors_of_http_clients_keep_their_replies(runtime, url):
    import aiohttp
    import openai
    import requests

    async def fetch():
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await session.get(url)

    errors = [
        raised(httpx.HTTPStatusError, lambda: httpx.get(url).raise_for_status()),
        raised(requests.HTTPError, lambda: requests.get(url).raise_for_status()),
        raised(
            openai.RateLimitError,
            lambda: openai.OpenAI(base_url=url, api_key="none", max_retries=0).models.list(),
        ),
    ]
    for error in errors:
        assert (error.response.status_code, error.response.headers["retry-after"]) == (429, "7")
        assert error.response.json()["error"]["message"] == "busy"
        assert str(error.request.url).startswith(url)
    assert (errors[2].status_code, errors[2].code) == (429, "slow_down")
    error = raised(urllib.error.HTTPError, urllib.request.urlopen, url)
    assert (error.code, error.headers["retry-after"], error.url) == (429, "7", url)
    assert b"busy" in error.read()
    error = raised(aiohttp.ClientResponseError, lambda: asyncio.run(fetch()))
    assert (error.status, error.headers["Retry-After"]) == (429, "7")
    assert str(error.request_info.url) == url


@embedded_only
def test_the_errors_of_a_refused_connection_keep_their_requests(runtime):
    import requests

    with HTTPServer(("127.0.0.1", 0), Refusing, bind_and_activate=False) as deaf:
        deaf.server_bind()
        url = f"http://127.0.0.1:{deaf.server_port}/"
        assert raised(httpx.ConnectError, httpx.get, url).request.url == url
        assert raised(requests.ConnectionError, requests.get, url).request.url == url
        reason = raised(urllib.error.URLError, urllib.request.urlopen, url).reason
    assert reason.errno == errno.ECONNREFUSED


class Booking(pydantic.BaseModel):
    nights: int
    berth: str = ""

    @pydantic.field_validator("berth")
    @classmethod
    def check_berth(cls, berth):
        if berth == "taken":
            raise PydanticCustomError("taken", "{berth} is taken", {"berth": "B4"})
        raise ValueError("no such berth")


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


class SlottedError(Exception):
    __slots__ = ("code", "hint")

    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code, self.hint = code, None
        self.held = {"lock": threading.Lock(), "owner": "me", "error": self}


class FinalError(KeyError):
    def __init_subclass__(cls):
        raise TypeError


def throw(make):
    raise make()


def test_errors_keep_their_fields(runtime):
    error = raised(FileNotFoundError, open, "/no/such/file")
    assert (error.errno, error.filename) == (errno.ENOENT, "/no/such/file")
    assert str(error.cause) == "[Errno 2] No such file or directory: '/no/such/file'"
    error = raised(UnicodeDecodeError, b"a\xff".decode)
    assert (error.encoding, error.object, error.start, error.end) == ("utf-8", b"a\xff", 1, 2)
    error = raised(json.JSONDecodeError, json.loads, "[1,\n?")
    assert (error.lineno, error.colno, error.doc) == (2, 1, "[1,\n?")
    command = ["sh", "-c", "echo said; exit 3"]
    error = raised(subprocess.CalledProcessError, subprocess.check_output, command)
    assert (error.returncode, error.cmd, error.stdout) == (3, command, b"said\n")
    error = raised(sqlite3.OperationalError, lambda: sqlite3.connect(":memory:").execute("?"))
    assert error.sqlite_errorname == "SQLITE_ERROR"
    assert raised(SyntaxError, compile, "\n(", "f.py", "exec").lineno == 2
    assert raised(ModuleNotFoundError, __import__, "no_such").name == "no_such"
    assert raised(AttributeError, lambda: threading.Lock().missing).name == "missing"
    assert raised(ssl.SSLError, throw, lambda: ssl.SSLError(1, "bad")).errno == 1
    assert raised(psutil.NoSuchProcess, throw, lambda: psutil.NoSuchProcess(5)).pid == 5
    assert raised(FrozenError, throw, lambda: FrozenError(4)).code == 4
    error = raised(SlottedError, throw, lambda: SlottedError(code=5))
    assert (error.args, error.code, error.hint, error.held["owner"]) == (("code 5",), 5, None, "me")
    assert "lock object" in error.held["lock"]
    assert type(raised(KeyError, throw, lambda: FinalError("key")).cause) is FinalError


@embedded_only
@pytest.mark.parametrize("berth", ["taken", "unknown"])
def test_a_validation_error_keeps_its_list_of_errors(runtime, berth):
    with pytest.raises(pydantic.ValidationError) as local:
        Booking(nights="x", berth=berth)
    error = raised(pydantic.ValidationError, lambda: Booking(nights="x", berth=berth))
    assert (error.title, error.json()) == ("Booking", local.value.json())


@embedded_only
def test_a_group_keeps_its_members(runtime):
    def group():
        return ExceptionGroup("two", [SlottedError(code=1), ExceptionGroup("one", [KeyError(2)])])

    matched, rest = raised(ExceptionGroup, throw, group).split(SlottedError)
    assert (matched.message, matched.exceptions[0].code) == ("two", 1)
    assert rest.exceptions[0].exceptions[0].args == (2,)


@embedded_only
def test_an_exception_can_be_a_value(runtime):
    request = httpx.Request("GET", "http://127.0.0.1/")
    error = httpx.HTTPStatusError("no", request=request, response=httpx.Response(404))
    (returned,) = headway.get(call.remote(lambda errors: errors, [error]))
    assert (type(returned), returned.response.status_code) == (httpx.HTTPStatusError, 404)


@embedded_only
def test_a_pandas_without_copy_on_write_gets_a_copy_at_once(runtime, monkeypatch):
    ref = headway.put(make_frame(3))
    monkeypatch.setattr("pandas.__version__", "2.3.0")
    frame = headway.get(ref)
    frame["x"].array[0] = 9  # which goes round copy on write
    assert (frame["x"][0], headway.get(ref)["x"][0]) == (9, 0)
