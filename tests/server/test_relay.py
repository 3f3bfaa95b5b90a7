"""Replies that an app sends in unusual pieces."""

from tests.server.process import serving_all

APP = """
from fastapi import FastAPI, Response
from headway import serve

api = FastAPI()

@api.middleware("http")
async def in_pieces(request, call_next):
    "Starlette sends the whole body, and then an empty last piece."
    return await call_next(request)

@serve.deployment
@serve.ingress(api)
class App:
    @api.get("/{status}")
    async def answer(self, status: int):
        return Response("mine", status)

app = App.bind()
"""


def test_nothing_is_sent_after_a_replys_last_byte(tmp_path):
    (tmp_path / "main.py").write_text(APP)
    with serving_all("main:app", cwd=tmp_path) as server:
        for status in (500, 200):  # a 500 comes from the replica all at once
            reply = server.http.get(f"/{status}")
            assert (reply.status_code, reply.text) == (status, "mine")
        assert server.log() == ""
