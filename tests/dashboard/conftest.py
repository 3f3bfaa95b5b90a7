import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.dashboard.hostile import ADMIN_KEY, DEPLOYMENT, MODEL, PLAIN_KEY, TENANT
from tests.server.process import PATIENCE, serving_all

OFF_THE_NETWORK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
APP = f"""
import asyncio, os
from fastapi import FastAPI
from headway import serve

api = FastAPI()

@serve.deployment(name={DEPLOYMENT!r}, num_replicas=2, device="cpu", max_ongoing_requests=1)
async def worker(gate):
    while not os.path.exists(gate):
        await asyncio.sleep(0.01)

@serve.deployment(name="__proto__", max_ongoing_requests=10)
@serve.ingress(api)
class Front:
    def __init__(self, worker):
        self.worker = worker

    @api.get("/wait")
    async def wait(self, gate: str):
        await self.worker.remote(gate)

    @api.get("/{{path:path}}")
    def anything(self, path: str):
        return "the app's"

app = Front.bind(worker.bind())

@serve.deployment
def double(n):
    return 2 * n

with serve.InputNode() as x:
    graph = double.options(name="again").bind(double.bind(x))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    """An app at /, a declared graph and a model. Its clients send the admin's key."""
    folder = tmp_path_factory.mktemp("dashboard")
    (folder / "shop.py").write_text(APP)
    (folder / "keys.toml").write_text(
        f'[[keys]]\nkey = "{ADMIN_KEY}"\ntenant = {json.dumps(TENANT)}\nadmin = true\n'
        f'[[keys]]\nkey = "{PLAIN_KEY}"\ntenant = "other"\n'
    )
    flags = "--keys=keys.toml", "--device=cpu", f"--served-model-name={MODEL}"
    with serving_all("shop:app", "shop:graph", tiny_model, *flags, cwd=folder) as server:
        server.http.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
        server.openai = server.openai.with_options(api_key=ADMIN_KEY)
        yield server


@pytest.fixture(scope="module")
def browser():
    """It must end with its module, since Playwright keeps an event loop running on this thread."""
    path = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if path is None:
        pytest.fail(
            "the dashboard's tests need chromium on PATH; on Debian, apt-get install chromium",
            pytrace=False,
        )
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFF_THE_NETWORK)


@pytest.fixture
def page(browser):
    """Any error in a script, breach of the page's policy or dialog fails the test."""
    faults = []
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: faults.append(message.text))
        yield page
    assert [each for each in faults if "Failed to load resource" not in str(each)] == []
