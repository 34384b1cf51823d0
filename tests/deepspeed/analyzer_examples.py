"""What the analyzers' tests share: arguments, and the files that they must give, in plain Python."""

import numpy as np
import torch

from gpusampler.formats.indexed import IndexedFile

PER_SAMPLE = "single_value_per_sample"
TOTAL = "accumulate_value_over_samples"


def value_of(batch):
    return batch["x"] if isinstance(batch, dict) else batch[0] if isinstance(batch, list) else batch


def total_of(batch):
    return torch.stack([value_of(batch).sum(), (value_of(batch) % 2).sum()])


def arguments(save_path, **changes):
    """One metric of each type: `m` is the sample's value, and `t` their sum and the number of odd ones."""
    return {
        "batch_size": 4,
        "metric_names": ["m", "t"],
        "metric_functions": [value_of, total_of],
        "metric_types": [PER_SAMPLE, TOTAL],
        "save_path": str(save_path),
        **changes,
    }


def rows(path):
    file = IndexedFile(path)
    return [row.tolist() for row in np.split(file.values, np.cumsum(file.sizes)[:-1])]


def all_rows(save_path):
    return {path.stem: rows(path) for path in save_path.glob("*/*.idx") if "_thread" not in path.name}


def expected_rows(values):
    distinct = sorted(set(values))
    members = [[i for i, value in enumerate(values) if value == wanted] for wanted in distinct]
    step = max(1, len(distinct) // 100)
    merged = [[i for row in members[k : k + step] for i in row] for k in range(0, len(members), step)]
    return {
        "m_sample_to_metric": [[value] for value in values],
        "m_index_to_metric": [[value] for value in distinct],
        "m_index_to_sample": members,
        "m_index_to_sample_percentile_merged": merged,
        "t_metric_value": [[sum(values), sum(value % 2 for value in values)]],
    }
