"""Each hand-written family in diffusers' layout against the same checkpoint as a stock pipeline, in this process."""

from functools import partial
from itertools import count

from tests.benchmarks.common import Row, median_seconds
from tests.support.cases import ROOT
from tests.support.in_process import InProcess
from tests.support.pipelines import FAMILIES, saved
from tests.support.stock import pictures_of

REQUEST = {"size": "256x256", "steps": 4}
AT_ONCE = 4
_numbers = count()


def draw(stack, amount, options):
    chosen = [next(_numbers) for _ in range(amount)]
    requests = [REQUEST | options | {"prompt": f"{n}: {'a cat ' * (n % 5 + 1)}", "seed": n} for n in chosen]
    for result in pictures_of(stack, requests):
        stack.runner.decode(result)


def measure():
    for name in FAMILIES:
        saved(name, folder := ROOT / "build" / f"{name}-by-hand", sharpness=1, width=512, layers=6)
        stacks = InProcess(folder, "stock"), InProcess(folder)
        options = {"guidance": 4, "negative_prompt": "blurry"} if name == "qwen_image" else {}
        for amount, rounds in ((1, 3), (AT_ONCE, 1)):
            stock_s, ours_s = median_seconds(*(partial(draw, own, amount, options) for own in stacks), rounds=rounds)
            detail = f"{ours_s:.2f} s against {stock_s:.2f} s"
            yield Row(f"{name}: speed by hand / as a stock pipeline, {amount} at once", stock_s / ours_s, detail)
