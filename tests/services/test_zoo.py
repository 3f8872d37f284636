"""Every checkpoint of the zoo, as a stock pipeline in process, against diffusers."""

import pytest

from tests.support.cases import psnr
from tests.support.stock import in_batons_terms, paused_threads, pictures_of
from tests.support.zoo import ZOO, Reference, requests_for, table

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ZOO)
def test_each_task_draws_diffusers_picture_alone_and_in_a_mixed_batch(name, tmp_path):
    entry = ZOO[name]
    with table.served(name, tmp_path / name) as stack:
        reference = Reference(name, tmp_path / name)
        requests, wanted = [], []
        for case in entry.cases:
            own = requests_for(entry, case)
            drawn = [reference.draw(case, **request) for request in own]
            own = [in_batons_terms(request) for request in own]
            assert stack.work(**own[2]).dit.call.pipeline == case.pipeline
            assert psnr(pictures_of(stack, own[2:])[0], drawn[2]) >= 50, f"{case}, alone"
            assert psnr(drawn[0], drawn[1]) < 35  # or any picture would pass
            requests += own
            wanted += [(case, picture) for picture in drawn]
        mixed = pictures_of(stack, requests, arrivals=[number % 2 for number in range(len(requests))])
        for picture, (case, drawn) in zip(mixed, wanted, strict=True):
            assert psnr(picture, drawn) >= 50, f"{case}, in the batch"
        assert not paused_threads()
        open("/tmp/rows", "a").write(table.row(name, stack))


def test_the_zoo_is_as_large_as_the_docs_say():
    classes = {case.pipeline for entry in ZOO.values() for case in entry.cases}
    families = {entry.family for entry in ZOO.values()}
    assert f"{len(classes)} classes in {len(families)} families" in table.PAGE.read_text()
