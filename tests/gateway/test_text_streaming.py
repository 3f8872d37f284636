"""A stage's tokens on their way to the client, against the tokenizer's own decoding of the whole."""

import random
from dataclasses import replace

import pytest
from tokenizers import decoders
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from baton.client.events import EventReader
from baton.client.requests import build_request
from baton.v1.stage_pb2 import Report, RunResponse, Tokens
from baton_gateway.api.http.choices import as_written
from baton_gateway.planning.request import TemplateOptions, check_request
from baton_gateway.streaming.responses import Responses
from tests.support.causal_lms import SMOL, prompter_only, sentencepiece_tokenizer

TEXTS = ["雪地の狐", "🦊", "👩‍👩‍👧", " café", "\n", "a", " b", "  ", "\ufffd", "Привет"]
TAGS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<think>", "</think>", "<|channel>", "<channel|>"]
DECODERS = {
    "llama": None,
    "gemma": [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()],
    "metaspace": [decoders.Metaspace()],
}
ENDING = RunResponse(report=Report())


class Model:
    def __init__(self, folder, tokenizer):
        self.stack = prompter_only(folder, tokenizer)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def ids(self, *spellings):
        return self.tokenizer.convert_tokens_to_ids(list(spellings))

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids):
        return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=True)

    def stream(self, ids, plain=False, **options):
        """The deltas of a request whose stage writes `ids`."""
        message = build_request("" if "prompt_token_ids" in options else "a", {"logprobs": 0} | options)
        request = replace(check_request(message, self.stack.pipeline), template=TemplateOptions(plain=plain))
        responses, reader = Responses(request, self.stack.prompter.work(request), {}, "", 0, 0), EventReader()
        responses.begin_attempt(None)
        events = [RunResponse(tokens=Tokens(ids=[token], logprob={"token_id": token})) for token in ids]
        deltas = []
        for event in [*events, ENDING]:
            deltas += [delta for response in responses.translate(event) for delta in reader.read(response)]
            if responses.stopped:
                break
        return deltas

    def random_ids(self, chance):
        """Parts of real texts' tokens, among single tokens of every kind and ids that the tokenizer lacks."""
        ids = []
        for _ in range(chance.randrange(8)):
            whole = self.encode(chance.choice(TEXTS))
            cut = chance.randrange(len(whole))
            tag, unknown = chance.choice(self.tokenizer.all_special_ids), len(self.tokenizer) + 3
            single = [[chance.randrange(limit)] for limit in (260, len(self.tokenizer))]
            ids += chance.choice([whole, whole, whole[:cut], whole[cut:], [tag], [unknown], *single])
        return ids


@pytest.fixture(scope="module", params=["byte-level", *DECODERS])
def model(request, tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained(SMOL) if request.param == "byte-level" else sentencepiece_tokenizer()
    if steps := DECODERS.get(request.param):
        backend = tokenizer.backend_tokenizer
        backend.decoder = decoders.Sequence(steps)
        keys = {"eos_token": "</s>", "chat_template": tokenizer.chat_template}
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **keys)
    return Model(tmp_path_factory.mktemp("model"), tokenizer)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    words = ["analysis", "final", "assistant", "thought", "▁Hm", "▁Hello"]
    return Model(tmp_path_factory.mktemp("llama"), sentencepiece_tokenizer(words, TAGS))


def text_of(deltas, part="answer"):
    return "".join(delta.text for delta in deltas if delta.part == part)


def logprobs_of(deltas):
    return [entry for delta in deltas for entry in delta.logprobs]


def assert_logprobs_join(deltas):
    for delta in deltas:
        assert [entry.token_id for entry in delta.logprobs] == delta.token_ids
        assert "".join(entry.text for entry in as_written(delta.logprobs)) == delta.text
    assert "".join(entry.text for entry in as_written(logprobs_of(deltas))) == text_of(deltas)
    assert b"".join(bytes(entry.utf8) for entry in logprobs_of(deltas)).decode(errors="replace") == text_of(deltas)


def test_random_ids_stream_as_they_decode_and_their_logprobs_join_to_that(model):
    chance = random.Random(17)
    for _ in range(600):
        ids = model.random_ids(chance)
        deltas = model.stream(ids)
        assert text_of(deltas) == model.decode(ids), ids
        assert [entry.token_id for entry in logprobs_of(deltas)] == ids
        assert_logprobs_join(deltas)
        deltas = model.stream(ids, logprobs=None)
        assert text_of(deltas) == model.decode(ids), ids
        assert [delta.token_ids for delta in deltas[: len(ids)]] == [[token] for token in ids]


def test_random_ids_end_before_a_random_stop_string(model):
    chance = random.Random(18)
    for _ in range(600):
        ids = model.random_ids(chance)
        whole = model.decode(ids) or "a"
        start = chance.randrange(len(whole))
        stop = whole[start : start + chance.randint(1, 3)]
        deltas = model.stream(ids, stop=stop)
        sent = [token for delta in deltas for token in delta.token_ids]
        assert sent == ids[: len(sent)]
        assert stop in model.decode(sent) or sent == ids
        assert text_of(deltas) == model.decode(sent).partition(stop)[0], (ids, stop)
        assert_logprobs_join(deltas)


def test_a_prompt_that_is_cut_anywhere_is_continued_with_only_new_text(model):
    chance = random.Random(19)
    for _ in range(40):
        ids = model.encode("a" + "".join(chance.choices(TEXTS[:-2], k=3)))
        whole = model.decode(ids)
        known = ""
        for cut in range(1, len(ids)):
            if whole.startswith(so_far := model.decode(ids[:cut]).rstrip("\ufffd")):
                known = max(known, so_far, key=len)
            deltas = model.stream(ids[cut:], prompt_token_ids=ids[:cut])
            assert known + text_of(deltas) == whole, (ids, cut)
            assert_logprobs_join(deltas)


def test_a_character_that_the_prompt_leaves_unfinished_is_not_new_text(llama):
    prompt = llama.ids("▁a", "<0xF0>", "<0x9F>")
    assert text_of(llama.stream(llama.ids("▁b"), prompt_token_ids=prompt)) == " b"


def test_each_token_of_an_emoji_has_its_byte(llama):
    entries = logprobs_of(llama.stream(llama.ids("▁a", "<0xF0>", "<0x9F>", "<0xA6>", "<0x8A>", "▁b", "</s>")))
    assert [entry.text for entry in entries] == ["a", *"\ufffd" * 4, " b", "</s>"]
    assert [entry.text for entry in as_written(entries)] == ["a", "", "", "", "🦊", " b", ""]
    assert [entry.utf8 for entry in entries] == [[97], [0xF0], [0x9F], [0xA6], [0x8A], [32, 98], []]


def test_whole_tokens_are_sent_at_once_and_a_newline_stops_at_once(llama):
    assert [delta.text for delta in llama.stream(llama.ids("▁a", "▁b", "a"))] == ["a", " b", "a"]
    deltas = llama.stream(llama.ids("▁a", *["<0x0A>"] * 9), stop="\n\n")
    assert (text_of(deltas), len(logprobs_of(deltas))) == ("a", 3)


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [("<|end|>", "a\n", 3), ("\n<|end|> b", "a", 4), ("<|end|>x", "a\n b a", 5), ("end", "a\n b a", 5)],
)
def test_a_stop_string_may_spell_a_special_token(llama, stop, text, tokens):
    deltas = llama.stream(llama.ids("▁a", "<0x0A>", "<|end|>", "▁b", "▁a"), stop=stop)
    assert (text_of(deltas), len(logprobs_of(deltas))) == (text, tokens)


@pytest.mark.parametrize(
    ("prompt", "written"),
    [
        (
            "<|start|> assistant",
            "<|channel|> analysis <|message|> ▁Hm <|end|> <|start|> assistant <|channel|> final <|message|>",
        ),
        ("<|channel|> analysis <|message|> a", "▁Hm <|end|> <|start|> assistant <|channel|> final <|message|>"),
        ("a", "<|channel> thought <0x0A> ▁Hm <channel|>"),
        ("<think> a </think> a", "<think> ▁Hm </think>"),
        ("<think> <0x0A>", "▁Hm </think>"),
    ],
)
def test_a_thought_is_apart_from_the_answer(llama, prompt, written):
    prompt, ids = llama.ids(*prompt.split()), llama.ids(*written.split(), "▁Hello", "</s>")
    deltas = llama.stream(ids, prompt_token_ids=prompt)
    assert (text_of(deltas, "thought").strip(), text_of(deltas)) == ("Hm", "Hello")
    assert [token for delta in deltas for token in delta.token_ids] == ids
    completion = llama.stream(ids, plain=True, prompt_token_ids=prompt)
    assert llama.decode(prompt) + text_of(completion) == llama.decode(prompt + ids)


def test_an_answer_with_no_channel_is_not_taken_for_a_header(llama):
    prompt = llama.ids("<think>", "a", "<|start|>", "assistant")
    assert text_of(llama.stream(llama.ids("▁Hello"), prompt_token_ids=prompt)) == " Hello"
