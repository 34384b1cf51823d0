"""A table's own index shows sorted rows and summaries, in every format that can hold one."""

import json

import numpy as np
import pytest
import torch

from gpusampler.formats import load_metric
from tests.formats.helpers import refusal

pd = pytest.importorskip("pandas")
pytest.importorskip("pyarrow")
pytest.importorskip("charset_normalizer")
pytestmark = pytest.mark.filterwarnings("error")

LOSS = [0.5, 2.25, 1.75, 0.25, 3.0, 1.0]


def tensors(frame):
    return {name: torch.tensor(frame[name].tolist()) for name in frame}


def shards(frame, folder):
    folder.mkdir(exist_ok=True)
    frame[:3].to_parquet(folder / "part-0.parquet")
    frame[3:].to_parquet(folder / "part-1.parquet")


def save_records(frame, path):
    np.save(path, frame.to_records(index=False))


WITH_INDEX = {
    "a.csv": lambda frame, path: frame.to_csv(path),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.feather": lambda frame, path: frame.to_feather(path),
    "shards": shards,
}
WITH_TEXT = {
    "b.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=","),
    "b.parquet": lambda frame, path: frame.to_parquet(path, index=False),
    "b.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "rows.json": lambda frame, path: frame.to_json(path, orient="records"),
    "lists.json": lambda frame, path: path.write_text(json.dumps(frame.to_dict("list"))),
}
WITH_NUMBERS = WITH_TEXT | {
    "c.txt": lambda frame, path: np.savetxt(path, frame, header=" ".join(frame)),
    "c.npy": save_records,
    "c.npz": lambda frame, path: np.savez(path, **frame),
    "c.pt": lambda frame, path: torch.save(tensors(frame), path),
    "c.safetensors": lambda frame, path: pytest.importorskip("safetensors.torch").save_file(
        tensors(frame), path
    ),
}


def save(frame, path):
    if path.name in WITH_INDEX:
        WITH_INDEX[path.name](frame, path)
    else:
        WITH_NUMBERS[path.name](frame.rename_axis("sample_id").reset_index(), path)
    return path


@pytest.mark.parametrize("name", WITH_INDEX | WITH_NUMBERS)
def test_sorted_rows_are_refused_and_shuffled_rows_warn(tmp_path, name):
    frame, path = pd.DataFrame({"loss": LOSS}), tmp_path / name
    for kept in (frame, frame.iloc[[0, 1, 2, 5]], frame.sort_values("loss", ignore_index=True)):
        assert load_metric(save(kept, path), "loss").tolist() == kept["loss"].tolist()
    for ascending in (True, False):
        save(frame.sort_values("loss", ascending=ascending), path)
        assert "shows that the rows were sorted" in refusal(path, "loss")
    for moved in (frame.iloc[[1, 0, 2, 5, 3, 4]], frame[::-1], frame.nlargest(4, "loss")):
        with pytest.warns(UserWarning, match="not in ascending order") as caught:
            assert load_metric(save(moved, path), "loss").tolist() == moved["loss"].tolist()
        assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize("name", WITH_INDEX | WITH_TEXT)
@pytest.mark.parametrize("labels", [range(6), "abcdef"], ids=["numbers", "text"])
def test_a_summary_is_no_sample(tmp_path, name, labels):
    frame, path = pd.DataFrame({"loss": LOSS}, list(map(str, labels))), tmp_path / name
    assert load_metric(save(frame, path), "loss").tolist() == LOSS
    total = pd.concat([frame, frame.sum().to_frame("Total").T])
    for summary in (total, frame.describe(), frame.agg(["min", "mean", "max"])):
        assert "a summary" in refusal(save(summary, path), "loss")


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "b.jsonl"])
def test_disorder_far_into_a_file_is_seen(tmp_path, name):
    frame = pd.DataFrame({"loss": LOSS * 200}, [*range(700), 701, 700, *range(702, 1200)])
    with pytest.warns(UserWarning, match="not in ascending order"):
        load_metric(save(frame, tmp_path / name), "loss")


def test_a_last_line_with_a_mean_and_no_id(write):
    rows = [{"id": 0, "loss": 1}, {"id": 1, "loss": 4}, {"loss": 2.5}]
    assert "a summary" in refusal(write("a.jsonl", "\n".join(map(json.dumps, rows))), "loss")


def test_ids_that_say_nothing_of_the_order(write, tmp_path):
    assert load_metric(write("a.csv", "doc_id,loss\n2,1\n0,5\n1,9\n"), "loss").tolist() == [1, 5, 9]
    assert load_metric(write("b.csv", ",n\nthe,9\nmean,4\ntotal,2\n")).tolist() == [9, 4, 2]
    pd.DataFrame({"ids": [[2], [1]], "n": [1, 2]}).to_parquet(tmp_path / "tokens.parquet")
    assert load_metric(tmp_path / "tokens.parquet").tolist() == [1, 2]
    (tmp_path / "parts").mkdir()
    for i in range(2):  # Each shard counts its own rows.
        pd.DataFrame({"n": [i, 7]}).to_parquet(tmp_path / "parts" / f"{i}.parquet", index=True)
    assert load_metric(tmp_path / "parts").tolist() == [0, 7, 1, 7]
