"""A loader's files in the folder of a `Trainer` checkpoint: its state as JSON, and each tensor as `.npy`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpusampler.formats.atomic import atomic_write

STATE_FILE = "loader_state.json"


def write(folder: Path, state: dict[str, Any], steps_per_epoch: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for key in [
        key for key, value in state.items() if isinstance(value, torch.Tensor) and key.isidentifier()
    ]:
        with atomic_write(folder / f"loader_{key}.npy") as file:
            np.save(file, state.pop(key).numpy())
    with atomic_write(folder / STATE_FILE) as file:
        file.write(json.dumps({"loader": state, "steps_per_epoch": steps_per_epoch}).encode())


def read(folder: Path) -> tuple[dict[str, Any], int]:
    try:
        saved = json.loads((folder / STATE_FILE).read_bytes())
        state, steps_per_epoch = dict(saved["loader"]), saved["steps_per_epoch"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / STATE_FILE} is not as prepare_trainer wrote it: {error!r}") from None
    for path in folder.glob("loader_*.npy"):
        state.setdefault(
            path.stem.removeprefix("loader_"), torch.from_numpy(np.load(path, allow_pickle=False))
        )
    return state, steps_per_epoch
