"""`headway serve config.yaml`, and builder functions."""

import json
import socket

import pytest

from headway.cli.config import ServeConfig
from headway.exceptions import InvalidRequest
from tests.cli.test_serve import only_error
from tests.runtime.conftest import runtime
from tests.server.process import PATIENCE, run_headway, serving_all

__all__ = ["runtime"]

APP = """
from __future__ import annotations
import asyncio, logging, os
import pydantic
import headway
from headway import serve

TOWN = os.environ.get("TOWN")

@serve.deployment(user_config={"tax": 0}, autoscaling_config={"max_replicas": 9})
class Till:
    def reconfigure(self, config):
        self.tax = config["tax"]

    def __call__(self):
        return [self.tax, os.environ.get("TOWN"), os.environ.get("COIN")]

@serve.deployment
class Shop:
    def __init__(self, built_with, *tills):
        self.built_with, self.tills = built_with, tills

    async def __call__(self, body):
        if body == "stall":
            await asyncio.Event().wait()
        logging.getLogger("ray.serve").debug("a sale")
        tills = [await till.remote() for till in self.tills]
        return [self.built_with, headway.current_urgency().priority, *tills]

class Stock(pydantic.BaseModel):
    apples: int

def typed(stock: Stock):
    return Shop.bind([stock.apples, TOWN], Till.bind(), Till.bind())

def plain(args):
    return Shop.bind([args, TOWN])

def failing(args):
    return args["pears"]

def wrong(args):
    return Shop

def two(first, second):
    pass

app = Shop.bind(TOWN)
"""

CONFIG = """\
proxy_location: EveryNode
http_options:
  host: 127.0.0.1
  port: 8000
  request_timeout_s: 6e2
grpc_options:
  port: 9000
  grpc_servicer_functions: []
logging_config:
  encoding: JSON
  logs_dir: null
applications:
- name: north
  route_prefix: /north
  import_path: shop:typed
  args:
    apples: "3"
  runtime_env:
    env_vars: {TOWN: Tromsø, COIN: krone}
  logging_config: {log_level: DEBUG}
  deployments:
  - name: Shop
    priority: bulk
  - name: Till_1
    num_replicas: 2
    user_config:
      tax: 25
    ray_actor_options:
      runtime_env:
        env_vars: {COIN: euro}
- name: south
  import_path: shop.app
  deployments:
- name: hidden
  route_prefix: null
  import_path: shop:plain
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "shop.py").write_text(APP)
    (tmp_path / "config.yaml").write_text(CONFIG)
    return tmp_path


def change(folder, old, new):
    assert old in CONFIG
    (path := folder / "config.yaml").write_text(CONFIG.replace(old, new, 1))
    return path


def test_a_config_file_builds_each_app_with_its_own_options_and_variables(folder):
    targets = "config.yaml", "shop:plain", "apples=3", "note=a=b"
    with serving_all(*targets, cwd=folder) as server:
        server.http.base_url = server.http.base_url.join("/")  # without the first app's prefix
        assert server.http.base_url.port != 8000  # a flag wins over the file
        assert server.http.post("/north", json=1).json() == [
            [3, "Tromsø"],
            10,
            [0, "Tromsø", "krone"],
            [25, "Tromsø", "euro"],
        ]
        assert server.http.post("/", json=1).json() == [None, 0]
        built_with = [{"apples": "3", "note": "a=b"}, None]
        assert server.http.post("/default", json=1).json() == [built_with, 0]
        assert {"name": "hidden", "route_prefix": None} in server.http.get("/status").json()["apps"]
        assert len(server.replicas("Till_1")) == 2
        (line,) = map(json.loads, server.log().splitlines())
        assert (line["message"], line["application"]) == ("a sale", "north")


@pytest.mark.parametrize("runtime", ["ray"], indirect=True)
def test_a_config_file_runs_on_a_cluster(folder, runtime):
    config = """
    applications:
    - {name: a, import_path: "shop:app", runtime_env: {env_vars: {TOWN: Oslo}}, route_prefix: /a}
    - {name: b, import_path: "shop:app", runtime_env: {env_vars: {TOWN: Bodø}}, route_prefix: /b}
    """
    (folder / "config.yaml").write_text(config)
    with serving_all("config.yaml", "--address", runtime.address, cwd=folder) as server:
        urls = [server.http.base_url.join(prefix) for prefix in ("/a", "/b")]
        assert [server.http.post(url, json=1).json()[0] for url in urls] == ["Oslo", "Bodø"]
        server.process.terminate()  # which deletes its apps
        assert server.process.wait(PATIENCE) == 0


def test_a_config_file_sets_the_port_and_the_timeout(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        change(folder, "port: 8000", f"port: {taken.getsockname()[1]}")
        result = run_headway("serve", "config.yaml", cwd=folder)
        assert f"port {taken.getsockname()[1]} on 127.0.0.1 is in use" in only_error(result)
    config = "http_options: {request_timeout_s: 0.1}\napplications: [import_path: 'shop:app']"
    (folder / "config.yaml").write_text(config)
    with serving_all("config.yaml", cwd=folder) as server:
        assert server.http.post("/", json="stall").status_code == 504
        assert server.http.post("/", json=1, headers={"X-Timeout": "300"}).status_code == 200


@pytest.mark.parametrize(
    ("old", "new", "line", "says"),
    [
        ("EveryNode", "Disabled", 1, "proxy_location turns HTTP off"),
        ("EveryNode", "Everywhere", 1, "proxy_location must be"),
        ("port: 8000", "port: eighty", 4, "port must be from 1 to 65535; got 'eighty'"),
        ("port: 8000", "ssl_keyfile: key.pem", 4, "ssl_keyfile is not an option"),
        ("port: 8000", "host: localhost", 4, "host is given twice"),
        ("  port: 8000", "\tport: 8000", 4, "use spaces, not tabs"),
        ("functions: []", "functions: [a.b]", 8, "grpc_servicer_functions needs gRPC"),
        ("JSON", "XML", 10, "encoding must be"),
        ("applications", "apps", 12, "apps is not a key here; the keys are applications"),
        ("name: north", "name: 7", 13, "name must be text; got 7"),
        ("/north", "north", 14, "route_prefix must be a path"),
        ("import_path: shop:typed", "import: shop:typed", 15, "import is not a key here"),
        ("  import_path: shop:typed\n", "", 13, "import_path is missing"),
        ('"3"', "2025-13-01", 17, "'2025-13-01' is not a valid timestamp"),
        ('"3"', "!!python/object/apply:os.getpid []", 17, "could not determine a constructor"),
        ('apples: "3"', "7: 3", 16, "the key 7 must be text"),
        ("COIN: krone", "COIN: 7", 18, "env_vars"),
        ("DEBUG", "LOUD", 20, "log_level must be one of"),
        ("bulk", "soon", 23, "priority must be"),
        ("name: Till_1", "name: Shop", 24, "two deployments have the name 'Shop'"),
        ("num_replicas: 2", "num_replica: 2", 25, "num_replica is not an option"),
        ("num_replicas: 2", "autoscaling_config:\n      max_replicas: 0", 26, "max_replicas must"),
        ("name: south", "name: north", 31, "two apps have the name 'north'"),
        ("  deployments:\n- name", "  deployments: Shop\n- name", 33, "deployments must be a list"),
        ("route_prefix: null", "route_prefix: /north", 35, "two apps have the route_prefix"),
        ("- name: hidden", "---\n- name: hidden", 34, "expected a single document"),
        (CONFIG, "", 1, "applications is missing"),
        (CONFIG, "- shop:app", 1, "the file must be keys with values"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_names_its_key_and_line(folder, old, new, line, says):
    with pytest.raises(InvalidRequest, match=f"config.yaml, line {line}: .*{says}"):
        ServeConfig(change(folder, old, new))


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("shop:typed", "store:typed", "line 15: there is no module store"),
        ('"3"', "many", "line 17: the argument apples of shop:typed: Input should be"),
        ("shop:typed", "shop:app", "line 16: shop:app takes no args, but got apples"),
        ("Till_1", "Till_2", "line 24: shop:typed has no deployment of the name 'Till_2'; it has"),
        ("    env_vars: {TOWN", "    pip: [pandas]\n    env_vars: {TOWN", "pip"),
    ],
)
def test_a_mistake_that_needs_the_apps_code_names_its_line_too(folder, old, new, says):
    error = only_error(run_headway("serve", change(folder, old, new), "--port=0", cwd=folder))
    assert ("config.yaml, line " in error, says in error) == (True, True), error


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(folder, encoding):
    (folder / "windows.yaml").write_text(CONFIG, encoding, newline="\r\n")
    windows, plain = (ServeConfig(folder / name) for name in ("windows.yaml", "config.yaml"))
    assert (windows._apps, windows.http_options) == (plain._apps, plain.http_options)


def test_a_file_that_cannot_be_read_says_why(folder):
    with pytest.raises(InvalidRequest, match="No such file"):
        ServeConfig(folder / "none.yaml")
    (folder / "config.yaml").write_text(CONFIG, "cp1252")
    with pytest.raises(InvalidRequest, match="save it as UTF-8"):
        ServeConfig(folder / "config.yaml")


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("shop:typed", "the argument apples of shop:typed: Field required"),
        ("shop:typed apples=1 apples=2", "apples=... is given twice"),
        ("apples=1 shop:typed", "apples=... must follow the module:builder"),
        ("shop:wrong", "must return what bind(...) returns; got Deployment(name=Shop)"),
        ("shop:two", "in one parameter"),
        ("a.yaml b.yml", "give one config file"),
    ],
)
def test_a_mistake_with_a_builder_is_one_line(folder, words, says):
    assert says in only_error(run_headway("graph", *words.split(), cwd=folder))


def test_graph_calls_a_builder_and_shows_its_traceback(folder):
    assert "Till_1" in run_headway("graph", "shop:typed", "apples=1", cwd=folder).stdout
    assert 'return args["pears"]' in run_headway("graph", "shop:failing", cwd=folder).stderr
