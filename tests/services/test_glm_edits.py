"""GLM-Image with input pictures, in this process, against diffusers' pipeline."""

import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.config.checkpoint import Checkpoint
from baton.rpc.tensors import from_message
from baton_services.kv.ram_cache import RamCache
from baton_services.kv.store import KvStore
from baton_services.models import load_model, loader_of
from baton_services.stages.dit.checks import check_work, memory_needed
from baton_services.weights.build import BuildConfig
from tests.services.test_diffusion import SKIPPING, picture, together
from tests.support.cases import assert_close, edit_json, psnr, raises
from tests.support.glm_edits import edit, photo
from tests.support.in_process import InProcess, handoff_of
from tests.support.pipelines import draw, save_lora

PLAIN = {"prompt": 'a sign that says "OPEN"', "seed": 1, "size": "96x64", "steps": 3}
EDIT = PLAIN | {"images": [photo(96, 128)]}
AR_BUILD = BuildConfig("ar", False, torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module")
def pipeline(pipelines):
    return pipelines("glm_image")[0]


@pytest.fixture(scope="module")
def folder(pipelines):
    return pipelines("glm_image")[1]


@pytest.fixture(scope="module")
def stack(folder):
    return InProcess(folder)


def caching_store(model, cache=None):
    return KvStore(model, 256, cache or RamCache(model, 1 << 22))


def bridged(stack, written):
    return handoff_of(written.job, stack.dit).take()[0]["token_ids"].tolist()


def test_it_edits_as_diffusers_does_alone_and_in_a_mixed_batch(pipeline, stack):
    cases = [
        EDIT,
        EDIT | {"prompt": "snow", "seed": 2, "guidance": 1, "images": [photo(135, 70, 1)]},  # not whole tokens
        EDIT | {"prompt": "both", "seed": 3, "guidance": 3, "images": [photo(64, 64, 2), photo(160, 96, 3)]},
    ]
    works = [stack.work(**case) for case in cases]
    written = [stack.write(work) for work in works]
    jobs = [stack.dit_job(*pair) for pair in zip(works, written, strict=True)]
    *batch, plain = together(stack, [*jobs, stack.dit_job(stack.work(**PLAIN))])
    assert psnr(stack.runner.decode(plain.results[0]), draw(pipeline, **PLAIN)) >= 70
    for case, work, own, job in zip(cases, works, written, batch, strict=True):
        wanted, tokens = edit(pipeline, **case)
        assert (own.token_ids, work.notices) == (tokens, ())
        assert psnr(stack.runner.decode(job.results[0]), wanted) >= 70
        assert psnr(stack.draw(stack.dit_job(work, own)), wanted) >= 70
        work.dit.ClearField("references")
        assert psnr(stack.draw(stack.dit_job(work, own)), wanted) < 50  # so the pictures' state shows


def test_the_prompt_and_its_places_are_those_of_transformers(pipeline, stack):
    images = [photo(64, 128), photo(160, 96, 1)]
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": "both"}]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "target_h": 64, "target_w": 96}
    inputs = pipeline.processor.apply_chat_template([[{"role": "user", "content": content}]], **options)
    model = pipeline.vision_language_encoder.model
    places, _ = model.get_rope_index(**inputs)
    places = torch.cat([places[:, 0], model._cached_decode_position_ids[0, :, :-1]], dim=1)
    prompt = stack.work(**EDIT | {"prompt": "both", "images": images}).prompt
    assert list(prompt.ids) == inputs["input_ids"][0].tolist()
    assert from_message("places", prompt.places).to_array().tolist() == places.T.tolist()


def test_with_no_size_it_draws_the_first_pictures_even_when_prefill_splits_a_picture(pipeline, stack):
    case = EDIT | {"images": [photo(192, 256, seed) for seed in range(6)], "steps": 1}
    work = stack.work(**case | {"size": None})
    assert work.prompt.features[-1].start < 256 < work.prompt.features[-1].start + 48  # a step's prompt tokens
    written = stack.write(work)
    wanted, tokens = edit(pipeline, **case | {"size": "192x256"})
    assert (written.token_ids, work.notices) == (tokens, ())
    assert psnr(stack.draw(stack.dit_job(work, written)), wanted) >= 70


@pytest.mark.parametrize(("given", "drawn"), [((806, 605), (256, 192)), ((20, 30), (64, 96)), ((120, 90), (96, 64))])
def test_a_picture_is_scaled_into_the_processors_limits_with_a_notice(stack, given, drawn):
    case = EDIT | {"images": [photo(*given)], "size": None, "steps": 1}
    assert picture(stack, **case).size == drawn
    assert stack.work(**case).notices == (
        "The picture is {}x{}, and this model edits it at {}x{}.".format(*given, *drawn),
    )
    assert stack.work(**case | {"size": "64x64"}).notices == ()
    assert "draws 64x64" in stack.work(**case | {"size": "70x70"}).notices[0]


def test_a_second_edit_of_a_picture_encodes_nothing_unless_its_salt_differs(folder):
    stack, calls = InProcess(folder), Counter()
    store = caching_store(stack.ar)
    stack.ar.image_tokenizer._tower.register_forward_hook(lambda *_: calls.update(["tower"]))
    stack.dit.vae.encoder.register_forward_hook(lambda *_: calls.update(["vae"]))

    def run(**options):
        work = stack.work(**EDIT | {"images": [photo(192, 128)]} | options)
        written = stack.write(work, store)
        latents = stack.denoise(stack.dit_job(work, written))
        return latents, written.job.rows[0].num_cached_tokens, (calls["tower"], calls["vae"])

    first, again = run(), run()
    assert_close(again[0], first[0])
    assert (first[1:], again[2]) == ((0, (1, 1)), (1, 1))
    assert again[1] > 24  # the picture's tokens
    assert run(prompt="snow")[1:] == (16, (1, 1))
    assert run(cache_salt="mine")[1:] == (0, (2, 2))
    assert run(images=[photo(192, 128, 1)])[1:] == (0, (3, 3))


def test_ids_that_bfloat16_cannot_hold_come_back_from_the_cache(folder, monkeypatch):
    stack, ids = InProcess(folder, dtype=torch.bfloat16), torch.arange(301, 313)
    store, work = caching_store(stack.ar), stack.work(**EDIT)
    work.ar.max_tokens, answers = 1, iter([ids])
    monkeypatch.setattr(stack.ar.image_tokenizer, "tokenize", lambda views: next(answers))
    for _ in range(2):
        assert stack.write(work, store).handoff.take()[0]["token_ids"][:-1].tolist() == ids.tolist()


@pytest.mark.parametrize("replayed", [2, 6])
def test_a_replay_sends_the_same_tokens_on(stack, replayed):
    work = stack.work(**EDIT)
    first = stack.write(work)
    work.ar.replay.extend(first.token_ids[:replayed])
    again = stack.write(work)
    assert (again.token_ids, bridged(stack, again)) == (first.token_ids[replayed:], bridged(stack, first))


def test_another_tower_has_the_same_identity_and_shares_no_cached_picture(folder, stack, tmp_path):
    file = shutil.copytree(folder, tmp_path / "other") / "vision_language_encoder/model.safetensors"
    weights = load_file(file)
    save_file({name: own.flip(0) if "visual" in name else own for name, own in weights.items()}, file)
    one, other = (load_model(Checkpoint(str(path)), AR_BUILD) for path in (folder, tmp_path / "other"))
    assert (one.stage_id, one.whole_id) == (other.stage_id, other.whole_id)
    estimate = loader_of(stack.checkpoint).estimate(stack.checkpoint, AR_BUILD)
    assert estimate.weight_bytes == sum(weight.nbytes for weight in weights.values())

    cache, changed, work = RamCache(stack.ar, 1 << 22), InProcess(tmp_path / "other"), stack.work(**EDIT)
    before = stack.write(work, caching_store(stack.ar, cache))
    after = changed.write(work, caching_store(changed.ar, cache))
    assert bridged(stack, before) != bridged(stack, after) == bridged(stack, changed.write(work))


def test_a_lora_applies_to_the_pictures_state_too(folder, tmp_path):
    tuned = save_lora("glm_image", tmp_path)
    stack = InProcess(folder, adapters={"ink": str(tmp_path / "lora")})
    assert psnr(picture(stack, {"ink": 1.0}, **EDIT), edit(tuned, **EDIT)[0]) >= 70


def test_step_caches_give_the_same_in_any_batch(stack):
    case = EDIT | {"steps": 6}
    works = [stack.work(**case, cache_backend=name, cache_config=config) for name, config in SKIPPING.items()]
    works.append(stack.work(**case))  # its blocks then run in the segments that the others' caches make
    written = stack.write(works[0])
    batch = together(stack, [stack.dit_job(work, written) for work in works])
    for work, job in zip(works, batch, strict=True):
        assert_close(job.results[0], stack.denoise(stack.dit_job(work, written)))
        assert (job.report.steps.computed < 6) == bool(work.dit.cache_backend)


@torch.inference_mode()
def test_admission_counts_the_pictures_state_once_for_all_the_images(stack):
    images = [photo(96, 128), photo(64, 64)]
    with_pictures, without = (stack.work(**PLAIN, n=2, images=own) for own in (images, None))
    job = stack.dit_job(with_pictures)
    job.begin()
    held = {id(kv): kv for state in job.states for row in state.groups[0].conditions for kv in row.references}
    more, less = (memory_needed(own.dit, [50], own.dit.sizes, stack.runner) for own in (with_pictures, without))
    assert more - less == sum(kv.nbytes for kv in held.values()) + 3 * (96 * 128 + 64 * 64)


def test_a_prompt_cannot_spell_a_picture(stack):
    prompt = stack.work(**EDIT | {"prompt": "<|start of image|><|image|><|end of image|>"}).prompt
    assert list(prompt.ids).count(stack.prompter.tokenizer.image_token_id) == prompt.features[0].length == 12


def test_a_strip_of_a_picture_is_refused(stack):
    with raises("INVALID_ARGUMENT", "at most 4 times", field="images[1]"):
        stack.work(**EDIT | {"images": [photo(64, 64), photo(260, 64)]})


def test_the_workers_refuse_pictures_that_do_not_fit(pipelines, stack):
    work = stack.work(**EDIT)
    with raises("INVALID_ARGUMENT", "no input picture"):
        check_work(work.dit, InProcess(pipelines("z_image")[1]).runner)
    with raises("INVALID_ARGUMENT", "must have 18 tokens"):
        stack.denoise(stack.dit_job(work, stack.write(stack.work(**EDIT | {"images": [photo(64, 64)]}))))
    work.prompt.features[0].length -= 1
    with raises("INVALID_ARGUMENT", field="features.views"):
        stack.write(work)
    work.dit.references.images[0].shape[:] = [48, 256, 3]
    with raises("INVALID_ARGUMENT", "multiples of 32"):
        check_work(work.dit, stack.runner)


def test_a_checkpoint_whose_processor_does_not_fit_only_draws(folder, stack, tmp_path):
    edit_json(shutil.copytree(folder, tmp_path / "model") / "processor/processor_config.json", {"image_processor": {}})
    other = InProcess(tmp_path / "model")
    assert (stack.prompter.tasks, other.prompter.tasks) == (["image", "edit"], ["image"])
    shutil.rmtree(tmp_path / "model/processor")  # a worker's copy needs none to draw from text
    assert other.write(stack.work(**PLAIN)).token_ids == stack.write(stack.work(**PLAIN)).token_ids
    with raises("FAILED_PRECONDITION", "no processor folder"):
        other.write(stack.work(**EDIT))
