import pytest

pytest.register_assert_rewrite("tests.trainers.runs")


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    from tests.trainers.runs import run_module

    return run_module(request, tmp_path_factory.mktemp("ranks"))
