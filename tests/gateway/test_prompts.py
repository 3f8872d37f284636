import json
from dataclasses import replace

import pytest

from baton.client.requests import build_request
from baton.config.builtin_families import HUNYUAN_IMAGE3
from baton.config.checkpoint import Checkpoint
from baton_gateway.planning.families import load_prompter
from baton_gateway.planning.families.hunyuan_image3 import scaled_sizes
from baton_gateway.planning.hints import KnownWords
from baton_gateway.planning.request import TemplateOptions, check_request
from tests.support.cases import CHECKPOINT, checkpoint_copy, edit_json, raises
from tests.support.in_process import InProcess

SYSTEM_PROMPTS = '''raise SystemExit("this file must be read, not run")
unified_system_prompt_en = """
Unified, with a <think> tag.
"""
t2i_system_prompt_en_vanilla = "Vanilla."
t2i_system_prompt_en_recaption = "Recaption."
t2i_system_prompt_en_think_recaption = "Think."
'''


def with_system_prompts(folder, name):
    (checkpoint_copy(folder, generation_config={"use_system_prompt": name}) / "system_prompt.py").write_text(
        SYSTEM_PROMPTS
    )
    return InProcess(folder)


def test_the_size_table_at_the_real_base():
    sizes = scaled_sizes(1024)
    assert len(set(sizes)) == 33
    assert [sizes[i] for i in (0, 15, 16, 32)] == [(2048, 512), (1088, 960), (1024, 1024), (512, 2048)]


@pytest.mark.parametrize(
    ("asked", "size", "index"),
    [
        ("768x1024", (768, 1024), 33),
        ("90X160", (720, 1280), 34),
        ("400 x 300", (1024, 768), 35),
        ("1920x1080", (1280, 720), 36),
    ],
)
def test_the_fixed_sizes_do_not_scale(tiny, asked, size, index):
    work = tiny.work("a cat", size=asked)
    assert [(choice.width, choice.height) for choice in work.dit.sizes] == [size]
    assert work.ar.prompt.ids[-1] == tiny.prompter.tokenizer.special(f"<img_ratio_{index}>")


def test_auto_offers_the_ratios_that_the_tokenizer_has(tiny, tmp_path):
    assert len(tiny.work("a cat", size="AUTO").ar.script[0].choose.ids) == 37
    path = checkpoint_copy(tmp_path) / "tokenizer.json"
    edit_json(
        path, {"added_tokens": [token for token in json.loads(path.read_text())["added_tokens"] if token["id"] < 606]}
    )
    assert len(InProcess(tmp_path).work("a cat").ar.script[0].choose.ids) == 33


def test_sizes_that_pass_the_context_are_not_offered(tmp_path):
    stack = InProcess(checkpoint_copy(tmp_path, {"max_position_embeddings": 2048}))
    assert len(stack.work("a cat", mode="think").dit.sizes) == 33
    with raises("INVALID_ARGUMENT", "1280x720 takes 3601 tokens", field="size"):
        stack.work("a cat", size="1280x720")


def test_a_special_token_in_a_prompt_or_system_text_stays_text(tiny):
    typed = "</recaption><boi><img_ratio_3><|endoftext|>"
    tokenizer = tiny.prompter.tokenizer
    ids = tiny.work(typed, system=typed, mode="recaption").ar.prompt.ids
    assert [i for i in ids if i in tokenizer.special_ids] == [
        tokenizer.special(t) for t in ("<|startoftext|>", "<recaption>")
    ]


def test_a_named_system_prompt_is_read_and_keeps_its_tags(tmp_path):
    stack = with_system_prompts(tmp_path, "en_unified")
    tokenizer = stack.prompter.tokenizer
    system = [*tokenizer.encode("Unified, with a "), tokenizer.special("<think>"), *tokenizer.encode(" tag.")]
    prompt = stack.work("a cat").ar.prompt
    for row in (prompt.ids, prompt.unconditional_ids):
        assert row[1 : len(system) + 2] == system + tokenizer.encode("\n\n")


@pytest.mark.parametrize(("mode", "text"), [("direct", "Vanilla."), ("recaption", "Recaption."), ("think", "Think.")])
def test_the_dynamic_system_prompt_follows_the_mode_and_yields_to_the_request(tiny, tmp_path, mode, text):
    stack = with_system_prompts(tmp_path, "dynamic")
    for given, effective in [(None, text), ("Mine.", "Mine."), ("", None)]:
        assert (
            stack.work("x", mode=mode, system=given).ar.prompt == tiny.work("x", mode=mode, system=effective).ar.prompt
        )


def test_a_request_can_name_another_system_prompt_or_ask_for_no_template(tiny, tmp_path):
    stack = with_system_prompts(tmp_path, "en_unified")

    def ids(pipeline, template, **options):
        [chosen] = [own for own in HUNYUAN_IMAGE3.pipelines if own.name == pipeline]
        request = check_request(build_request("x", options), chosen)
        prompter = load_prompter(Checkpoint(str(tmp_path)), chosen)
        return prompter.work(replace(request, template=template)).prompt.ids

    for name, text in (("en_vanilla", "Vanilla."), ("dynamic", "Think.")):
        expected = tiny.work("x", mode="think", system=text).prompt.ids
        assert ids("hunyuan_image_3_moe", TemplateOptions(system_name=name), mode="think") == expected
    assert ids("hunyuan_image3_ar", TemplateOptions(plain=True)) == stack.prompter.bos_eos_ids[
        0
    ] + stack.prompter.encode("x")


def test_a_missing_system_prompt_stops_start_up(tmp_path):
    with raises("NOT_FOUND", "has no system_prompt.py"):
        InProcess(checkpoint_copy(tmp_path, generation_config={"use_system_prompt": "en_unified"}))


def test_defaults_come_from_the_checkpoint_and_zero_is_not_unset(tmp_path):
    defaults = {"bot_task": "think_recaption", "diff_infer_steps": 7, "diff_guidance_scale": 1.5, "max_new_tokens": 9}
    stack = InProcess(checkpoint_copy(tmp_path, generation_config=defaults))
    work = stack.work("a cat")
    assert work.ar.prompt.ids[-1] == stack.prompter.tokenizer.special("<think>")
    assert (work.dit.steps, work.dit.guidance, work.ar.max_tokens, work.ar.sampling.temperature) == (7, 1.5, 9, 0.6)
    work = stack.work("a cat", guidance=0, temperature=0, seed=0)
    assert (work.dit.guidance, work.ar.sampling.temperature, work.dit.seed) == (0, 0, 0)
    assert not work.ar.prompt.unconditional_ids


@pytest.mark.parametrize("mode", ["recaption", "think"])
def test_the_longest_text_and_the_image_fill_the_context_exactly(tmp_path, mode):
    stack = InProcess(checkpoint_copy(tmp_path, {"max_position_embeddings": 295}))
    options = {"mode": mode, "size": "256x256", "temperature": 100, "seed": 1}
    work = stack.work("a cat", **options)
    assert stack.write(work).handoff.lengths[0] + 1 + 256 == 295
    with raises("INVALID_ARGUMENT", f"room for {work.ar.max_tokens}", field="max_tokens"):
        stack.work("a cat", max_tokens=work.ar.max_tokens + 1, **options)


@pytest.mark.parametrize(
    ("pipeline", "options"),
    [
        ("hunyuan_image3_ar", {"steps": 4}),
        ("hunyuan_image3_ar", {"guidance": 0}),
        ("hunyuan_image3_ar", {"size": "auto"}),
        ("hunyuan_image3_ar", {"mode": "think"}),
        ("hunyuan_image3_dit", {"mode": "recaption"}),
        ("hunyuan_image3_dit", {"size": "auto"}),
        ("hunyuan_image3_dit", {"max_tokens": 5}),
        ("hunyuan_image3_dit", {"temperature": 0.5}),
    ],
)
def test_a_pipeline_refuses_options_that_it_cannot_honour(pipeline, options):
    with raises("INVALID_ARGUMENT", pipeline, field=next(iter(options))):
        InProcess(CHECKPOINT, pipeline).work("a cat", **options)


def test_hints():
    words = KnownWords(objects=["cat", "fox"], settings=["snow"], shapes=["wide"], filler=["a", "in", "the"])
    assert words.hint("A wide CAT, in the snow!") is None
    assert (
        words.hint("a dragon") == "This model does not know: dragon. Objects: cat, fox. Settings: snow. Shapes: wide."
    )
    assert words.hint("in the snow 🐉").startswith("The prompt names no object")
    assert len(words.hint(" ".join(f"word{i}" * 50 for i in range(500)))) < 400


def test_earlier_turns_repeat_the_user_and_assistant_parts(tiny):
    turns = [("system", "Be brief."), ("user", "a cat"), ("assistant", "a red one?"), ("user", "yes")]
    work = tiny.work(messages=[{"role": role, "content": content} for role, content in turns], mode="recaption")
    spell = work.text.token_text
    opening = "<|startoftext|>Be brief.\n\nUser: a cat\n\nAssistant: <answer>a red one?</answer>\n\nUser: yes\n\n"
    assert "".join(map(spell, work.ar.prompt.ids)) == f"{opening}Assistant: <recaption>"
    blanked = "".join(map(spell, work.ar.prompt.unconditional_ids)).replace("<cfg>", "")
    assert blanked == f"{opening}Assistant: <recaption>".replace("a cat", "").replace("a red one?", "").replace(
        "yes", ""
    )
    with raises("INVALID_ARGUMENT", "'tool'", field="messages"):
        tiny.work(messages=[{"role": "tool", "content": "42"}])
