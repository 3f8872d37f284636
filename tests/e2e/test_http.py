"""The OpenAI API through the official client. gRPC's answers are the reference."""

import base64
import io
import json
import re

import numpy as np
import openai
import pytest
from fastapi.openapi.models import OpenAPI
from openai.types import ImageEditCompletedEvent, ImageGenCompletedEvent, ImageGenPartialImageEvent, ImagesResponse
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from PIL import Image

from baton import Client
from tests.support.cases import psnr
from tests.support.processes import running
from tests.support.web import openai_client, send

FOX = "a fox in the snow"
QUICK = {"seed": 3, "num_inference_steps": 4}
GENERATIONS, CHAT = "/v1/images/generations", "/v1/chat/completions"


@pytest.fixture(scope="module")
def api(miniature):
    with openai_client(miniature) as connected:
        yield connected


@pytest.fixture(scope="module")
def client(miniature):
    with Client(miniature.address) as connected:
        yield connected


@pytest.fixture(scope="module")
def fox(client):
    return client.generate(FOX, seed=1, steps=10, size="64x64").images[0].data


def picture(encoded):
    return Image.open(io.BytesIO(base64.b64decode(encoded.rpartition(",")[2])))


def assert_same(encoded, image):
    assert psnr(picture(encoded), image.to_pil()) > 60  # one of the two may have its prefix from the cache


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def as_documented(kind, parsed):
    """The client itself does not check an answer against its types. Their sizes are only OpenAI's own."""
    fields = parsed.model_dump(exclude_unset=True)
    return kind.model_validate(fields | ({"size": "1024x1024"} if "size" in fields else {}))


def user(*parts):
    return [{"role": "user", "content": list(parts) if parts[1:] else parts[0]}]


@pytest.mark.parametrize(
    ("extra", "options"),
    [
        ({}, {}),
        ({"bot_task": "think_recaption", "guidance_scale": 2}, {"mode": "think", "guidance": 2}),
        ({"bot_task": "image", "negative_prompt": "a cat"}, {"mode": "direct", "negative_prompt": "a cat"}),
        ({"use_system_prompt": "custom", "system_prompt": "a cat"}, {"system": "a cat"}),
        ({"use_system_prompt": "None", "cache_backend": "sea_cache"}, {"system": "", "cache_backend": "sea_cache"}),
    ],
)
def test_an_image_is_that_of_grpc(api, client, extra, options):
    answer = api.images.generate(prompt=FOX, n=2, response_format="b64_json", extra_body=QUICK | extra)
    expected = client.generate(FOX, n=2, seed=3, steps=4, **options)
    for entry, image in zip(as_documented(ImagesResponse, answer).data, expected.images, strict=True):
        assert_same(entry.b64_json, image)
        assert entry.revised_prompt == (expected.text.rpartition("\n\n")[2] or None)
    assert (answer.size, answer.seed) == (f"{image.width}x{image.height}", 3)
    assert answer.usage.input_tokens == expected.usage.prompt_tokens


def test_what_vllm_omnis_clients_send_to_any_model_gets_a_notice(api, fox):
    unused = {"sys_type": "en_unified", "true_cfg_scale": 4.0}
    notices = api.images.edit(image=fox, prompt="make it night", extra_body=QUICK | unused).notices
    assert "true_cfg_scale has no effect" in notices[0]
    assert "no system prompt named en_unified" in notices[1]


@pytest.mark.parametrize("encode", [list, json.dumps])
def test_a_form_carries_a_list_of_adapters(api, fox, encode):
    adapters = encode([{"name": "ink", "scale": 1}, {"name": "oil", "scale": 500}])
    with pytest.raises(openai.BadRequestError, match=r"adapters.scale: must be from -100 to 100, got 500"):
        api.images.edit(image=fox, prompt="a", extra_body={"adapters": adapters})
    with pytest.raises(openai.BadRequestError, match="the same keys"):
        api.images.edit(image=fox, prompt="a", extra_body={"adapters": [{"name": "ink"}, {"name": "oil", "scale": 2}]})


def test_partial_images_sharpen_towards_the_last(api):
    stream = api.images.generate(
        prompt=FOX,
        stream=True,
        partial_images=3,
        output_format="webp",
        extra_body={"seed": 1, "num_inference_steps": 40},
    )
    *partials, last = stream
    final = picture(as_documented(ImageGenCompletedEvent, last).b64_json)
    assert (final.format, last.output_format) == ("WEBP", "webp")
    assert [as_documented(ImageGenPartialImageEvent, one).partial_image_index for one in partials] == [0, 1, 2]
    assert psnr(picture(partials[0].b64_json), final) < psnr(picture(partials[-1].b64_json), final)


def test_an_edit_takes_uploads_and_data_urls(api, client, miniature, fox):
    expected, upload = client.generate("make it night", images=[fox], seed=3, steps=4), ("fox.png", fox)
    for image in (upload, [upload]):
        answer = api.images.edit(image=image, prompt="make it night", extra_body=QUICK)
        assert_same(answer.data[0].b64_json, expected.images[0])
    assert 0 < answer.usage.input_tokens_details.image_tokens < answer.usage.input_tokens
    for field in ({"images": [{"image_url": data_url(fox)}]}, {"url": data_url(fox)}):
        _, answer = send(miniature, "/v1/images/edits", {"prompt": "make it night"} | QUICK | field)
        assert_same(answer["data"][0]["b64_json"], expected.images[0])
    cached = QUICK | {"cache_backend": "step_cache", "cache_config": {"velocity_skip_countdowns": [2, 1]}}
    [last] = api.images.edit(image=upload, prompt="make it night", stream=True, extra_body=cached)
    assert as_documented(ImageEditCompletedEvent, last).type == "image_edit.completed"


def test_chat_answers_about_an_image_whole_and_streamed(api, client, fox):
    expected = client.generate("what is this?", images=[fox], model="text", seed=0, logprobs=2)
    parts = {"type": "image_url", "image_url": {"url": data_url(fox)}}, {"type": "text", "text": "what is this?"}
    request = {"model": "text", "messages": user(*parts), "seed": 0, "logprobs": True, "top_logprobs": 2}
    [choice] = (answer := as_documented(ChatCompletion, api.chat.completions.create(**request))).choices
    assert "fox" in choice.message.content
    assert (choice.message.content, choice.finish_reason) == (expected.text, "stop")
    assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(
        [entry.logprob for entry in expected.logprobs], abs=1e-3
    )
    chunks = api.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    *chunks, last = (as_documented(ChatCompletionChunk, chunk) for chunk in chunks)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert (
        last.usage.total_tokens == answer.usage.total_tokens == expected.usage.prompt_tokens + len(expected.token_ids)
    )


def test_each_choice_has_the_next_seed(api, client):
    request = {"model": "text", "temperature": 3, "max_tokens": 6}
    expected = [client.generate("a cat", seed=seed, **request).text for seed in (5, 6, 7)]
    with api.chat.completions.stream(messages=user("a cat"), n=3, seed=5, **request) as stream:
        stream.until_done()
        gathered = stream.current_completion_snapshot
    for answer in (gathered, api.chat.completions.create(messages=user("a cat"), n=3, seed=5, **request)):
        assert [choice.message.content for choice in answer.choices] == expected
    assert len(set(expected)) == 3


def test_the_choices_of_a_long_prompt_tokenize_it_once(miniature):
    gateway = miniature.child("gateway")

    def cost(name, **keys):
        """The status, the gateway's seconds of CPU, and the requests that it has logged."""
        before = sum(gateway.cpu_times()[:2])
        body = {"model": "text", "messages": user("a red fox " * 100_000), "max_tokens": 1} | keys
        status, _ = send(miniature, CHAT, body, {"x-request-id": name})
        ended = [record for record in miniature.records("request ended") if record.get("request_id") == name]
        return status, sum(gateway.cpu_times()[:2]) - before, len(ended)

    _, alone, _ = cost("alone")
    status, seconds, requests = cost("refused", n=64)
    assert (status, requests, seconds < 4 * alone) == (400, 1, True)
    status, seconds, _ = cost("truncated", n=64, truncate_prompt_tokens=4)
    assert (status, seconds < 16 * alone) == (200, True)


def test_chat_with_a_model_that_draws_is_as_in_vllm_omni(client, miniature):
    extra = QUICK | {"width": 96, "height": 64, "bot_task": "think"}
    _, answer = send(miniature, CHAT, {"messages": user(FOX), "modalities": ["image"], "extra_body": extra})
    expected, message = (
        client.generate(FOX, seed=3, steps=4, size="96x64", mode="think"),
        answer["choices"][0]["message"],
    )
    assert_same(message["content"][0]["image_url"]["url"], expected.images[0])
    assert message["reasoning_content"] == expected.text


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the client's types know no pictures in an answer
def test_streamed_choices_gather_their_pictures_and_share_no_seed(api, client):
    extra = {"num_inference_steps": 4, "num_outputs_per_prompt": 2, "logprobs": True}
    with api.chat.completions.stream(model="", messages=user(FOX), n=2, seed=3, extra_body=extra) as stream:
        stream.until_done()
        _, second = stream.current_completion_snapshot.choices
    for part, image in zip(second.message.content, client.generate(FOX, seed=5, n=2, steps=4).images, strict=True):
        assert_same(part["image_url"]["url"], image)


def test_embeddings_have_length_one_in_both_encodings(api, client):
    expected = client.embed(["a cat", FOX], model="text", normalize=True)
    for encoding in (openai.omit, "float"):  # the client asks for base64 by itself
        answer = api.embeddings.create(input=["a cat", FOX], model="text", encoding_format=encoding)
        np.testing.assert_allclose([entry.embedding for entry in answer.data], expected.vectors, atol=1e-5)
        assert answer.usage.prompt_tokens == expected.usage.prompt_tokens
    assert len(api.embeddings.create(input=[5, 6, 7], model="text").data) == 1


def test_models_and_health(api, miniature):
    assert [model.id for model in api.models.list()] == ["miniature", "text"]
    assert "embed" in api.models.retrieve("text").tasks
    assert send(miniature, "/health") == (200, {"status": "ok"})
    with pytest.raises(openai.NotFoundError) as caught:
        api.models.retrieve("some/other")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def part(url):
    return user({"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": url}})


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (GENERATIONS, {}, "prompt"),
        (GENERATIONS, {"prompt": "\ud800"}, "prompt"),
        (GENERATIONS, {"prompt": FOX, "num_inference_steps": 0}, "num_inference_steps"),
        (GENERATIONS, {"prompt": FOX, "guidance_scale": float("nan")}, "guidance_scale"),
        (GENERATIONS, {"prompt": FOX, "seed": -1}, "seed"),
        (GENERATIONS, {"prompt": FOX, "steps": 4}, "steps"),
        (GENERATIONS, {"prompt": FOX, "response_format": "pdf"}, "response_format"),
        (GENERATIONS, {"prompt": FOX, "partial_images": 2}, "partial_images"),
        (GENERATIONS, {"prompt": FOX, "output_format": "gif"}, "output_format"),
        (GENERATIONS, {"prompt": FOX, "output_compression": 50}, "output_compression"),
        (GENERATIONS, {"prompt": FOX, "use_system_prompt": "custom"}, "system_prompt"),
        (GENERATIONS, {"prompt": FOX, "cache_config": json.loads('{"a":' * 500 + "1" + "}" * 500)}, "cache_config"),
        (GENERATIONS, {"prompt": FOX, "size": "big", "stream": True}, "size"),
        (GENERATIONS, {"prompt": FOX, "model": "text"}, "model"),
        (GENERATIONS, b"[" * 100_000, None),
        (GENERATIONS, b"\xff{", None),
        ("/v1/images/edits", {"prompt": FOX}, "image"),
        ("/v1/images/edits", {"prompt": FOX, "image": data_url(b"text")}, "image[0]"),
        ("/v1/images/edits", {"prompt": FOX, "image": "/etc/hostname"}, "image[0]"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": user("a") * 10_001}, "messages"),
        (CHAT, {"messages": user(*[{"type": "text", "text": ""}] * 9000) * 3}, "messages"),
        (CHAT, {"messages": part(data_url(b"text"))}, "messages[0].content[1]"),
        (CHAT, {"messages": user("a"), "width": 8, "height": 8}, "width"),
        (CHAT, {"messages": part("https://example.invalid/a.png")}, "messages[0].content[1].image_url.url"),
        (CHAT, {"messages": user("a"), "model": "text", "frequency_penalty": 1}, "frequency_penalty"),
        (CHAT, {"messages": user("a"), "model": "text", "max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"messages": user("a"), "model": "text", "n": 2, "seed": -1}, "seed"),
        (CHAT, {"messages": user("a"), "modalities": ["text"]}, "modalities"),
        (CHAT, {"messages": user(None)}, "messages[0].content"),
        (CHAT, {"messages": user("a"), "continue_final_message": True}, "continue_final_message"),
        (CHAT, {"messages": user("a"), "model": "text", "add_generation_prompt": False}, "add_generation_prompt"),
        ("/v1/completions", {"prompt": "a"}, "model"),
        ("/v1/completions", {"prompt": [[10**6]], "model": "text"}, "prompt"),
        ("/v1/embeddings", {"input": ["a", ""], "model": "text"}, "input[1]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named_as_the_caller_wrote_it(miniature, path, body, param):
    status, answer = send(miniature, path, body)
    assert (status, answer["error"]["param"], answer["error"]["type"]) == (400, param, "invalid_request_error")
    assert answer["error"]["message"].startswith(param or "the body")


def test_what_asks_for_nothing_is_accepted(miniature):
    neutral = {"frequency_penalty": 0.0, "tools": [], "stop": None, "top_k": -1, "user": "ann", "max_tokens": 1}
    body = json.dumps({"model": "text", "messages": user("a")} | neutral).encode("utf-8-sig")
    assert send(miniature, CHAT, body)[0] == 200


def test_hints_are_served_with_a_notice(api, fox):
    def named(notices):
        return [notice.split()[2] for notice in notices if notice.endswith("has no effect on this server.")]

    hints = {"metadata": {"team": "a"}, "parallel_tool_calls": False, "prompt_cache_key": "k", "store": True}
    messages = [{"role": "user", "content": "a cat", "name": "ann"}, {"role": "assistant", "content": None}, *user("a")]
    request = {"model": "text", "messages": messages, "max_tokens": 1, "n": 2, "service_tier": "auto", **hints}
    last_chunk = list(api.chat.completions.create(**request, stream=True))[-1]
    for choice in (*api.chat.completions.create(**request).choices, *last_chunk.choices):
        assert named(choice.notices) == sorted([*hints, "name"])
    drawn = api.images.generate(prompt=FOX, quality="hd", style="vivid", extra_body=QUICK)
    edited = api.images.edit(image=fox, prompt="make it night", quality="auto", input_fidelity="high", extra_body=QUICK)
    assert (named(drawn.notices), named(edited.notices)) == (["quality", "style"], ["input_fidelity"])


def test_a_continued_message_goes_on_as_the_whole_answer_did(api, client):
    whole = client.generate("a cat", model="text", temperature=0).text
    start = whole[: whole.rindex(" ")]
    messages = [*user("a cat"), {"role": "assistant", "content": start}]
    extra = {"continue_final_message": True}
    answer = api.chat.completions.create(model="text", messages=messages, temperature=0, extra_body=extra)
    assert start + answer.choices[0].message.content == whole


def test_the_openapi_document_describes_the_routes_and_their_bodies(miniature):
    status, document = send(miniature, "/openapi.json")
    OpenAPI.model_validate(document)
    schemas = document["components"]["schemas"]
    assert set(re.findall(r'"#/([^"]+)"', json.dumps(document))) <= {f"components/schemas/{name}" for name in schemas}
    posts = {path: methods["post"] for path, methods in document["paths"].items() if "post" in methods}
    del posts["/v1/jobs/{job_id}/cancel"]
    assert (status, len(posts), all("requestBody" in post for post in posts.values())) == (200, 7, True)
    reference = posts[CHAT]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    assert {"messages", "num_inference_steps", "metadata"} <= set(schemas[reference.rpartition("/")[2]]["properties"])


def test_with_a_setting_a_chat_has_text_as_content_and_pictures_in_images(client):
    expected = client.generate(FOX, seed=3, steps=4, mode="recaption")
    request = {"model": "", "messages": user(FOX), "extra_body": QUICK | {"bot_task": "recaption"}}
    flags = "--chat-images", "images", "--http-port", 0, "--dtype", "float32"
    with running("serve", *flags) as served, openai_client(served) as api:
        [whole] = as_documented(ChatCompletion, api.chat.completions.create(**request)).choices
        with api.chat.completions.stream(**request) as stream:
            [streamed] = stream.get_final_completion().choices
        request["messages"] += [whole.message, *user("make it night")]
        follow_up = api.chat.completions.create(**request)
    for message in (whole.message, streamed.message):
        assert message.content == expected.text
        assert_same(message.images[0]["image_url"]["url"], expected.images[0])
    assert (
        follow_up.usage.prompt_tokens
        > client.generate("make it night", images=expected.images, steps=1).usage.image_tokens
    )


def test_other_refusals_have_the_same_shape(miniature):
    form = {"content-type": "multipart/form-data; boundary=x"}
    for expected, *request in (
        (404, "/v1/audio/speech", {}),
        (405, GENERATIONS),
        (400, "/v1/images/edits", b"no form", form),
        (403, GENERATIONS, {"prompt": FOX}, {"sec-fetch-site": "cross-site"}),
        (403, GENERATIONS, {"prompt": FOX}, {"origin": "http://other.example"}),
        (413, GENERATIONS, b"", {"content-length": str(257 << 20)}),
        (413, GENERATIONS, (bytes(1 << 20) for _ in range(257))),
        (413, GENERATIONS, b"[" + b"0," * 5_000_000 + b"0]"),
    ):
        status, answer = send(miniature, *request)
        assert (status, set(answer["error"])) == (expected, {"message", "type", "param", "code"})
