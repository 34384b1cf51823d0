"""A pytest plugin that puts every test on the stand-in, so that benchmarks take their CUDA branches."""

import pytest

from tests.conftest import stand_in  # noqa: F401


@pytest.fixture(autouse=True)
def _on_the_stand_in(request):
    request.getfixturevalue("stand_in")()
