import pytest

from tests.support.in_process import InProcess
from tests.support.pipelines import FAMILIES


@pytest.mark.parametrize("name", FAMILIES)
def test_a_size_that_is_rounded_down_gets_a_notice(pipelines, name):
    stack = InProcess(pipelines(name)[1])
    for size in ("70x64", "64x75"):
        [notice] = stack.work("a cat", size=size).notices
        assert notice.endswith("so it draws 64x64.")
    assert [stack.work("a cat", size=size).notices for size in ("96x64", "auto")] == [(), ()]
