"""Open WebUI's server, asked as its own page asks it."""

import json
import time
from uuid import uuid4

import httpx
import pytest

from tests.clients.programs import settings
from tests.clients.programs.scripted import THOUGHT, Call
from tests.clients.programs.user import stop
from tests.server.process import PATIENCE

# Or it would download a model for its own search of documents.
OFFLINE = (
    "export OFFLINE_MODE=true RAG_EMBEDDING_ENGINE=openai DATA_DIR=$HOME GLOBAL_LOG_LEVEL=WARNING\n"
)
TASK = "### Task"


def wait_for(ask):
    deadline = time.monotonic() + PATIENCE
    while not (answer := ask()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return answer


@pytest.fixture
def webui(model, user):
    def is_up():
        assert process.poll() is None
        try:
            return http.get("/health").is_success
        except httpx.ConnectError:
            return False

    process = user.start(OFFLINE + settings.block("Open WebUI", "sh"))
    try:
        with httpx.Client(base_url="http://127.0.0.1:8080", timeout=PATIENCE) as http:
            wait_for(is_up)
            account = {"name": "Ada", "email": "ada@example.com", "password": uuid4().hex}
            token = http.post("/api/v1/auths/signup", json=account).json()["token"]
            http.headers["Authorization"] = f"Bearer {token}"
            yield http
    finally:
        stop(process)


def say(webui, text, after=None, **fields):
    """Returns the stored reply, once it and its background tasks have ended."""
    id, parent = str(uuid4()), after and after["id"]
    message = {"id": str(uuid4()), "parentId": parent, "role": "user", "content": text}
    body = {"model": settings.MODEL, "stream": True, "session_id": "page", "id": id}
    body |= {"parent_id": parent, "chat_id": after and after["chat_id"], "user_message": message}
    chat = webui.post("/api/chat/completions", json=body | fields).json()["chat_id"]
    wait_for(lambda: not webui.get(f"/api/tasks/chat/{chat}").json()["task_ids"])
    stored = webui.get(f"/api/v1/chats/{chat}").json()["chat"]
    return stored["history"]["messages"][id] | {"chat_id": chat}


def test_it_chats_with_tools_runs_tasks_less_urgently_and_compacts(model, webui):
    assert settings.MODEL in [each["id"] for each in webui.get("/api/models").json()["data"]]
    tasks = {"title_generation": True, "tags_generation": True, "follow_up_generation": True}
    answer = {"title": "The time", "tags": ["clocks"], "follow_ups": ["And tomorrow?"]}
    clock = Call("get_current_timestamp", {})
    with model.replying(clock, "Late.", aside={TASK: json.dumps(answer)}) as turns:
        reply = say(webui, "What time is it?", background_tasks=tasks)
        wait_for(lambda: webui.get("/api/v1/chats/").json()[0]["title"] == answer["title"])
    assert (reply["content"], reply["followUps"]) == ("Late.", answer["follow_ups"])
    assert reply["output"][0]["content"][0]["text"] == THOUGHT
    chat = [turn for turn in turns if TASK not in turn.prompt]
    assert "current_timestamp" in chat[1].last_result
    assert [turn.priority for turn in chat] == [0, 0]
    assert [turn.priority for turn in turns if turn not in chat] == [1, 1, 1]

    with model.replying(*6 * ["It is long."], aside={TASK: "Ada sent long texts."}) as turns:
        for _ in range(6):
            reply = say(webui, "The tide is in and out. " * 1200, after=reply)
    assert "Ada sent long texts." in turns[-1].prompt
