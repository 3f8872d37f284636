"""What the openai package sends for control pictures and pipeline options, and the request that it becomes."""

import asyncio
import base64
import json
from types import SimpleNamespace

import httpx2
import openai
import pytest
from starlette.requests import Request

from baton.client.requests import build_request
from baton_gateway.api.http import bodies, chat, images

URL = "data:image/png;base64," + base64.b64encode(b"depth").decode()
OPTIONS = {"eta": 0.5, "on": True, "name": "a b", "sigmas": [1, 0.5], "one": [2]}
EXTRA = {"control": {"depth-v1.1": URL}, "control_scale": 0.5, "options": OPTIONS}
EXPECTED = EXTRA | {"control": {"depth-v1.1": b"depth"}}


def received(call):
    """Returns the body that the gateway reads from what `call` sends."""
    sent = []

    def answer(request):
        sent.append(request)
        return httpx2.Response(200, json={})

    transport = httpx2.Client(transport=httpx2.MockTransport(answer))
    call(openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="unused", http_client=transport))
    [request] = sent

    async def receive():
        return {"type": "http.request", "body": request.read()}

    headers = [(b"content-type", request.headers["content-type"].encode())]
    scope = {"type": "http", "headers": headers, "state": {"body": SimpleNamespace(size=0)}}
    exchange = SimpleNamespace(request=Request(scope, receive), notices=[])
    return asyncio.run(bodies.read(exchange, (images.BODIES | chat.BODIES)[request.url.path]))


def test_in_json():
    body = received(lambda api: api.images.generate(prompt="a", extra_body=EXTRA))
    assert body.message(body.prompt) == build_request("a", EXPECTED | {"previews": 0})


@pytest.mark.parametrize("as_text", [False, True])
def test_in_a_form(as_text):
    extra = {name: json.dumps(value) for name, value in EXTRA.items()} if as_text else EXTRA
    body = received(lambda api: api.images.edit(prompt="a", image=b"photo", mask=b"mask", extra_body=extra))
    own = {"images": [b"photo"], "mask": b"mask", "previews": 0}
    assert body.message(body.prompt) == build_request("a", EXPECTED | own)


def test_a_control_picture_may_be_an_upload():
    files = [("image", b"photo"), ("control[depth]", b"depth")]
    form = {"headers": {"Content-Type": "multipart/form-data"}}
    body = received(lambda api: api.post("/images/edits", cast_to=object, files=files, options=form))
    assert body.message("").control["depth"].data == b"depth"


@pytest.mark.parametrize("text", ["a", ""])
def test_one_turn_with_a_picture_is_a_prompt_for_a_model_that_cannot_chat(text):
    parts = [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": URL}}]
    request = {"model": "", "messages": [{"role": "user", "content": parts}], "extra_body": EXTRA | {"strength": 0.5}}
    body = received(lambda api: api.chat.completions.create(**request))
    expected = build_request(text, EXPECTED | {"images": [b"depth"], "strength": 0.5})
    assert body.requests(draws=True, chats=False) == [expected]
