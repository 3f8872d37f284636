"""Each field of a request, through a served HunyuanImage-3."""

import io
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch
import yaml
from PIL import ExifTags, Image

from baton.v1 import gateway_pb2 as pb
from baton.v1 import tensor_pb2
from baton.v1.gateway_pb2_grpc import GatewayStub
from baton_services.models import flow
from tests.support import cases
from tests.support.adapters import HUNYUAN_LAYERS, checkpoint_with, linear_layers, merged, with_adapter
from tests.support.cases import CASES, CHECKPOINT, assert_close, psnr, raises
from tests.support.in_process import InProcess
from tests.support.processes import baton, running, wait_for

WIDE = cases.CASES_FOLDER / "input-wide.png"
DRAW = {"mode": "direct", "size": "256x256", "steps": 2, "seed": 1, "outputs": "latents"}
WRITE = DRAW | {"mode": "recaption", "max_tokens": 6, "temperature": 0}
SMALL = {"model": "small"}
ANSWER = {"model": "text", "max_tokens": 6, "temperature": 0}
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def tuned(folder, seed):
    return with_adapter(linear_layers(CHECKPOINT), folder, seed, target_modules=HUNYUAN_LAYERS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("inputs")


@pytest.fixture(scope="module")
def small(folder):
    """The same weights with one small size, since a picture of 256x256 takes seconds to decode."""
    return cases.checkpoint_copy(folder / "small", {"image_sizes": [[64, 64]]})


@pytest.fixture(scope="module")
def stack(folder, small):
    for seed, name in enumerate(["ink", "oil"]):
        tuned(folder / name, seed)
    models = {
        "image": {
            "model": str(CHECKPOINT),
            "adapters": {"ink": "ink", "oil": "oil"},
            "stages": {"dit": {"replicas": 2}},
        },
        "text": {"model": str(CHECKPOINT), "pipeline": "hunyuan_image3_ar"},
        "small": {"model": str(small), "adapters": {"ink": "ink", "oil": "oil"}},
    }
    (folder / "stack.yaml").write_text(yaml.safe_dump({"version": 1, "models": models}))
    with running("serve", "--config", folder / "stack.yaml", "--dtype", "float32") as served:
        yield served


def latents_of(result):
    return torch.from_numpy(result.outputs["latents"])


def test_text_ids_and_embeddings_draw_the_same(client, tiny):
    ids = tiny.prompter.encode("a red fox in the snow")
    table, expected = tiny.ar.model.wte.weight[ids], client.generate("a red fox in the snow", **WRITE | SMALL)
    assert torch.equal(table, table.bfloat16().float())
    embeds = [table, table.bfloat16(), table.double().numpy(), table.numpy().astype(">f4")]
    for prompt in ({"prompt_token_ids": ids}, *({"prompt_embeds": own} for own in embeds)):
        result = client.generate(**prompt, **WRITE | SMALL)
        assert result.token_ids == expected.token_ids
        assert_close(latents_of(result), latents_of(expected))


def test_truncation_and_the_template(client, tiny):
    ids = tiny.prompter.encode(prompt := "a red fox in the snow")
    for side, kept in ((None, ids[-3:]), ("right", ids[:3])):
        cut = client.generate(prompt, truncate_prompt_tokens=3, truncation_side=side, **DRAW | SMALL)
        assert_close(latents_of(cut), latents_of(client.generate(prompt_token_ids=kept, **DRAW | SMALL)))
    case = CASES["text"]["expected"]
    bare = client.generate(prompt_token_ids=case["prompt_ids"], add_special_tokens=False, **ANSWER)
    assert (bare.usage.prompt_tokens, bare.token_ids) == (len(case["prompt_ids"]), case["appended_ids"][:6])


def test_latents_out_and_in_and_sigmas(client):
    options, tensors = cases.options_for("direct") | {"outputs": ["latents"]}, cases.tensors_of("direct")
    assert_close(latents_of(client.generate(**options))[0], tensors["latents"])
    noise = flow.noise(tensors["latents"].shape, options.pop("seed"))
    sigmas = flow.schedule(options.pop("steps"), 3.0)
    for given in (
        {"latents": noise, "sigmas": sigmas},
        {"latents": noise[None].numpy(), "sigmas": np.array(sigmas[:-1])},
    ):
        result = client.generate(**options | {"size": None}, additional_information=given)
        assert_close(latents_of(result)[0], tensors["latents"])
    two = client.generate(
        **options, n=2, additional_information={"latents": torch.stack([noise, -noise]), "sigmas": [1e-4]}
    )
    assert (latents_of(two) - torch.stack([noise, -noise])).abs().max() < 0.01


def test_hidden_states_reach_the_client_through_the_dit_stage(client, tiny):
    options = cases.options_for("recaption") | {"outputs": ["hidden_states", "latents"]}
    client.generate(**options)  # so that the prompt is cached
    result, expected = client.generate(**options), CASES["recaption"]["expected"]
    hidden = torch.from_numpy(result.outputs["hidden_states"])
    assert len(hidden) == len(expected["prefix_ids"][0])
    assert_close(
        tiny.ar.lm_head(hidden[len(expected["prompt_ids"]) - 1]), cases.tensors_of("recaption")["first_logits"]
    )


def test_adapters_share_a_batch_and_equal_the_merged_models(client, tmp_path, small):
    def merged_stack(seed, scale):
        network = merged(tuned(tmp_path / "adapter", seed), scale)
        return InProcess(checkpoint_with(network, small, tmp_path / f"{seed} {scale}"))

    plain, ink, oil = InProcess(small), merged_stack(0, 1), merged_stack(1, 0.5)
    choices = [
        (None, plain, plain),
        ("ink", ink, ink),
        ([{"name": "oil", "scale": 0.5}], oil, oil),
        ([{"name": "ink", "stage": "dit"}], plain, ink),
        ([{"name": "ink", "stage": "ar"}, {"name": "oil", "scale": 0.5, "stage": "dit"}], ink, oil),
    ]
    options = WRITE | SMALL | {"steps": 4, "data_parallel_rank": 0}
    with ThreadPoolExecutor(len(choices)) as pool:
        results = list(pool.map(lambda choice: client.generate("a cat", adapters=choice[0], **options), choices))
    for result, (_, writer, painter) in zip(results, choices, strict=True):
        written = writer.write(work := writer.work("a cat", **options))
        assert result.token_ids == written.token_ids
        assert_close(latents_of(result)[0], painter.denoise(painter.dit_job(work, written)))
    assert min((latents_of(a) - latents_of(b)).abs().max() for a in results for b in results if a is not b) > 0.01
    assert client.models()[0].adapters == ["ink", "oil"]


def test_an_adapter_from_the_command_line(client, folder, small, tmp_path):
    flags = ["--mode=direct", "--size=256x256", "--steps=2", "--seed=1", "--adapter-scale=2", "-o", tmp_path / "a.png"]
    local = ["--model", small, "--pipeline=hunyuan_image3_dit", "--dtype=float32", "--adapter", folder / "ink"]
    assert baton("generate", "a cat", *local, *flags).returncode == 0
    served = client.generate("a cat", adapters=[{"name": "ink", "scale": 2}], **DRAW | SMALL)
    assert psnr(Image.open(tmp_path / "a.png"), served.images[0].to_pil()) >= 60


def test_a_phone_photo_and_its_uuid(client):
    upright = Image.open(WIDE).convert("RGB").resize((2900, 4200))
    grain = np.random.default_rng(0).integers(-12, 12, (2900, 4200, 3))
    stored = Image.fromarray(
        (np.asarray(upright.transpose(Image.Transpose.ROTATE_90)) + grain).clip(0, 255).astype(np.uint8)
    )
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    stored.save(file := io.BytesIO(), "jpeg", quality=97, exif=exif)
    assert len(file.getvalue()) > 5 << 20
    ask = {"prompt": "what is this?", "cache_salt": "mine", **ANSWER}
    first = client.generate(images=[{"data": file.getvalue(), "uuid": "photo"}], **ask)
    for same in ({"uuid": "photo"}, Image.open(file)):
        again = client.generate(images=[same], **ask)
        assert (again.token_ids, again.usage.cached_tokens) == (first.token_ids, first.usage.prompt_tokens - 1)
    assert client.generate(images=[{"data": WIDE, "uuid": "photo"}], **ask).usage.cached_tokens == 0
    with raises("NOT_FOUND", field="images[0]"):
        client.generate(images=[{"uuid": "photo"}], **ask | {"cache_salt": "theirs"})


def test_a_request_id_is_refused_only_while_in_flight(client):
    running_one = client.stream("a cat", request_id="job-1", **DRAW | {"steps": 1000})
    next(running_one)
    with raises("ALREADY_EXISTS", field="request_id"):
        client.generate("a cat", request_id="job-1", **DRAW)
    next(running_one)
    running_one.close()
    wait_for(lambda: not any(replica.running for replica in client.models()[0].replicas))
    assert client.generate("a cat", request_id="job-1", **DRAW).request_id == "job-1"


def test_arrival_time_counts_as_waiting(client):
    late, prompt = (client.generate("a", arrival_time=at, **ANSWER).timings for at in (time.time() - 500, None))
    assert 500 < late.queue_s < late.first_token_s < late.total_s < 600
    assert prompt.queue_s == prompt.stages[0].queue_s


def test_trace_headers_reach_every_stage(client, stack):
    client.generate("a cat", trace_headers={"Traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}, **DRAW)
    wait_for(lambda: {r["service"] for r in stack.records() if r.get("trace_id") == TRACE} == {"gateway", "ar", "dit"})


def test_a_rank_pins_a_replica(client):
    pinned = client.stream("a cat", data_parallel_rank=1, **DRAW | {"steps": 1000})
    next(pinned)
    wait_for(lambda: [replica.running for replica in client.models()[0].replicas] == [0, 0, 1])
    for rank, replicas in ((1, [0, 1]), (None, [0, 0])):
        stages = client.generate("a cat", data_parallel_rank=rank, **DRAW).timings.stages
        assert [stage.replica for stage in stages] == replicas
    pinned.close()


def test_a_follow_up_about_a_picture(client, tiny):
    first = client.generate("what is this?", images=[WIDE], resumable=True, **ANSWER)
    second = client.generate("and where?", resume=first.resume_token, **ANSWER)
    assert second.usage.cached_tokens == first.usage.prompt_tokens + 5
    whole = InProcess(CHECKPOINT, "hunyuan_image3_ar").work("what is this?", images=[WIDE], max_tokens=6, temperature=0)
    pieces = ["\n\n", "User: ", "and where?", "\n\n", "Assistant: "]
    whole.ar.prompt.ids.extend(first.token_ids + [id_ for piece in pieces for id_ in tiny.prompter.encode(piece)])
    assert (second.usage.prompt_tokens, second.token_ids) == (len(whole.ar.prompt.ids), tiny.write(whole).token_ids)


def test_tasks(client):
    tasks = {model.alias: model.tasks for model in client.models()}
    assert tasks.pop("small") == tasks["image"]
    assert tasks == {
        "image": ["image", "chat", "edit", "redraw", "inpaint"],
        "text": ["text", "chat", "describe", "embed"],
    }
    with raises("INVALID_ARGUMENT", "does not do the task embed; its tasks are image, chat, edit"):
        client.embed("a cat")
    assert client.embed(["a cat", [1, 2]], model="text").vectors.shape == (2, 64)


def info(**values):
    return {"prompt": "a", "additional_information": values}


@pytest.mark.parametrize(
    ("options", "field", "problem"),
    [
        ({"prompt_token_ids": [1, 640]}, "prompt_token_ids", "0 to 639"),
        ({"prompt_token_ids": [-1]}, "prompt_token_ids", "0 to 639"),
        ({"prompt_token_ids": [1], "prompt": "a"}, "prompt_token_ids", "cannot go with prompt"),
        ({"prompt_embeds": np.ones((3, 65))}, "prompt_embeds", "width 65"),
        ({"prompt_embeds": np.ones((0, 64))}, "prompt_embeds", "shape"),
        ({"prompt_embeds": np.ones((3, 64), int)}, "prompt_embeds", "floats"),
        ({"prompt_embeds": np.ones((3, 64), complex)}, "prompt_embeds", "dtype"),
        ({"prompt_embeds": torch.full((3, 64), torch.nan).bfloat16()}, "prompt_embeds", "NaN"),
        ({"prompt_embeds": np.full((3, 64), 1e300)}, "prompt_embeds", "beyond float32"),
        ({"prompt_embeds": np.ones((30_000, 64))}, "prompt_embeds", "room for"),
        ({"prompt": "a", "images": [b"no picture"]}, "images[0]", "not a PNG"),
        ({"prompt": "a", "images": [WIDE] * 17}, "images", "the limit is 16"),
        ({"prompt": "a", "images": ["/no/such.png"]}, "images", "No such file"),
        ({"prompt": "a", "truncation_side": "left"}, "truncation_side", "would do nothing"),
        ({"prompt": "a", "system": "b", "add_special_tokens": False}, "add_special_tokens", "template"),
        (info(noise=[1]), "additional_information", "reads latents, sigmas"),
        (info(sigmas=[1]) | {"model": "text"}, "additional_information", "reads none"),
        (info(sigmas="1"), "additional_information.sigmas", "a tensor or a list"),
        (info(sigmas=[0.5, 0.7]), "additional_information.sigmas", "fall"),
        (info(sigmas=[1, "a"]), "additional_information.sigmas", "numbers"),
        (info(sigmas=[]), "additional_information.sigmas", "numbers"),
        (info(sigmas=[1, 0.5]) | {"steps": 3}, "steps", "sigmas make 2"),
        (info(latents=np.ones((8, 3, 3))), "additional_information.latents", r"256x256 takes \[8, 16, 16\]"),
        (info(latents=np.ones((2, 8, 16, 16))), "n", "for 2 images"),
        ({"prompt": "a", "outputs": "latents", "model": "text"}, "outputs", "it has hidden_states"),
        ({"prompt": "a", "adapters": "chalk"}, "adapters", "has ink, oil"),
        ({"prompt": "a", "adapters": [{"name": "ink", "stage": "vae"}]}, "adapters.stage", "ar, dit"),
        ({"prompt": "a", "adapters": [{"name": "ink", "scale": np.nan}]}, "adapters.scale", "-100 to 100"),
        ({"prompt": "a", "data_parallel_rank": 2}, "data_parallel_rank", "from 0 to 1"),
        ({"prompt": "a", "arrival_time": 2e12}, "arrival_time", "seconds since 1970"),
        ({"prompt": "a", "request_id": "a\nb"}, "request_id", "A-Z"),
        ({"prompt": "a", "trace_headers": {"cookie": "a"}}, "trace_headers", "traceparent"),
        ({"prompt": "a", "resumable": True}, "resumable", "applies to text"),
        ({"prompt": "a", "resume": "x", "model": "text"}, "resume", "not a resume_token"),
    ],
)
def test_bad_input_names_its_field(client, options, field, problem):
    with raises("INVALID_ARGUMENT", problem, field=field):
        client.generate(**options)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        *(
            (
                {"prompt_embeds": tensor_pb2.Tensor(dtype="DATA_TYPE_FLOAT32", shape=[2, 64], data=bytes(size))},
                "has 512 bytes",
            )
            for size in (0, 511, 513)
        ),
        ({"prompt_embeds": tensor_pb2.Tensor(dtype="DATA_TYPE_FLOAT32", shape=[0, 2**62])}, "no tensor can have"),
        ({"prompt": "a", "additional_information": {"sigmas": pb.Information()}}, "a tensor or a list"),
    ],
)
def test_what_only_a_plain_grpc_caller_can_send(stack, fields, problem):
    with grpc.insecure_channel(stack.address) as channel, pytest.raises(grpc.RpcError) as refusal:
        next(GatewayStub(channel).Generate(pb.GenerateRequest(**fields)))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert problem in refusal.value.details()
