"""A group that serves only one kind of device gets tensors of that kind, wherever the sampler draws."""

import pytest
import torch.distributed as dist

from gpusampler import PrioritySampler


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("backends", "kind"), [("cuda:nccl", "cuda"), ("cpu:gloo", "cpu"), ("cpu:gloo,cuda:nccl", "cuda")]
)
def test_a_priority_update(stand_in, monkeypatch, device, backends, kind):
    def all_gather(parts, own, group):
        assert {each.device.type for each in (*parts, own)} == {kind}
        for part in parts:
            part.copy_(own)

    stand_in()
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_rank", lambda group: 1)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: backends)
    monkeypatch.setattr(dist, "all_gather", all_gather)
    sampler = PrioritySampler([1, 1], batch_size=2, rank=1, world_size=2, device=device)
    sampler.update([1], [3.0])
    assert sampler.probabilities([0, 1]).tolist() == [0.25, 0.75]
