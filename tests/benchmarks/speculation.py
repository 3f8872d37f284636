"""SmolLM2 with `--speculate` against plain decoding, one stream at a time."""

from functools import partial

from tests.benchmarks.common import Row, concurrently, median_seconds, serve_smol

DRAFT = 8
TOKENS = 96
PASSAGES = [
    "The lighthouse stood on a rock at the mouth of the bay. Every evening its keeper climbed the stairs, trimmed the "
    "wick and polished the great lens. In winter the storms threw spray over the gallery, and the supply boat could "
    "not land for weeks. He kept a diary of the ships that passed, and of the birds that struck the glass at night.",
    "To make the soup, slice two onions and soften them in butter over a low flame. Add a pound of carrots, a spoon "
    "of ground cumin and enough stock to cover them. Let it simmer for half an hour, then blend it until smooth. "
    "Serve it hot, with yogurt, toasted seeds and a thick slice of bread.",
    "A red fox sits in fresh snow at the edge of a birch wood. Low morning light falls from the left and catches the "
    "frost on its fur. Behind it a frozen stream winds towards blue hills. The picture is a watercolour with soft "
    "edges, a pale sky and long violet shadows.",
    "The committee met on Tuesday to discuss the new library. The architect showed three designs, of which the "
    "second was the cheapest. Members asked about parking, heating and access for wheelchairs. A vote was put off "
    "until March, when the survey of the site should be complete.",
]
TASKS = ["Correct the spelling in this text:", "Rewrite this text more formally:"]
REWRITING = [{"prompt": f"{task}\n\n{text}", "temperature": 0} for task in TASKS for text in PASSAGES]
TOPICS = ["why the sky is blue", "how bread rises", "the life of a bee", "a storm at sea"]
OTHER = [{"prompt": f"Write about {topic}.", "temperature": 0.8, "seed": seed} for seed, topic in enumerate(TOPICS)]


def measure():
    with serve_smol("--no-cache") as plain, serve_smol("--no-cache", "--speculate", DRAFT) as speculating:
        for title, requests, target in (("rewriting a text", REWRITING, 1.5), ("sampled free text", OTHER, 0.97)):
            written = {}

            def run(served, requests=requests, written=written):
                results = concurrently(served.address, [own | {"max_tokens": TOKENS} for own in requests], 1)
                written[served] = [result.token_ids for result in results]

            plain_s, speculating_s = median_seconds(partial(run, plain), partial(run, speculating), rounds=3)
            equal = sum(a == b for a, b in zip(*written.values(), strict=True))
            rates = [sum(map(len, written[plain])) / seconds for seconds in (speculating_s, plain_s)]
            detail = "{:.0f} against {:.0f} tokens a second".format(*rates) + f"; {equal} of {len(requests)} equal"
            yield Row(f"Speed with `--speculate {DRAFT}` / plain, {title}", plain_s / speculating_s, detail, target)
