"""Index samplers for distributed PyTorch training, computed on the GPU, with exact resume.

The public API is `__all__`, here and in `gpusampler.deepspeed`. All other modules are private.
"""

from gpusampler.analysis import Total, analyze
from gpusampler.formats import load_metric
from gpusampler.samplers.curriculum import CurriculumSampler, Metric
from gpusampler.samplers.embed import embed_shuffle
from gpusampler.samplers.index import DistributedDeterministicSampler, DistributedRandomSampler
from gpusampler.samplers.mixture import MixtureSampler
from gpusampler.samplers.priority import PrioritySampler
from gpusampler.schedules import Discrete, Linear, Root

__version__ = "0.1.0"

__all__ = [
    "CurriculumSampler",
    "Discrete",
    "DistributedDeterministicSampler",
    "DistributedRandomSampler",
    "Linear",
    "Metric",
    "MixtureSampler",
    "PrioritySampler",
    "Root",
    "Total",
    "analyze",
    "embed_shuffle",
    "load_metric",
]
