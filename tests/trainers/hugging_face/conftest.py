import multiprocessing.forkserver

import pytest

pytest.register_assert_rewrite("tests.trainers.hugging_face.jobs")

TRAINERS = [f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "reward", "grpo", "rloo")]
MODELS = [f"transformers.models.{name}.modeling_{name}" for name in ("llama", "bert")]


@pytest.fixture(scope="package", autouse=True)
def _frameworks():
    """Fork these tests' ranks from a server that has spent the seconds that the imports take."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("OMP_NUM_THREADS", "1")
        multiprocessing.forkserver._forkserver._stop()
        multiprocessing.set_forkserver_preload(
            ["tests.trainers.runs", *TRAINERS, *MODELS, "sentence_transformers"]
        )
        multiprocessing.forkserver.ensure_running()
        yield
        multiprocessing.forkserver._forkserver._stop()
