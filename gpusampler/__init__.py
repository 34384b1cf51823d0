"""Index samplers for distributed PyTorch training, computed on the GPU, with exact resume.

The public API is `__all__`, here, in `gpusampler.deepspeed` and in `gpusampler.lightning`. All other modules
are private.
"""

from gpusampler.analysis import Total, analyze
from gpusampler.batching import Grouped, Packed, Padded
from gpusampler.formats import load_metric
from gpusampler.previews import Preview, preview
from gpusampler.samplers.curriculum import CurriculumSampler
from gpusampler.samplers.data import DataSampler
from gpusampler.samplers.embed import embed_shuffle
from gpusampler.samplers.index import DistributedDeterministicSampler, DistributedRandomSampler
from gpusampler.samplers.metrics import Metric
from gpusampler.samplers.mixture import MixtureSampler
from gpusampler.samplers.priority import PrioritySampler
from gpusampler.samplers.rate import RateSampler
from gpusampler.samplers.source import Blocks, Source
from gpusampler.schedules import Discrete, Linear, Root
from gpusampler.tokens import Pieces, TokenFiles, Windows, collate_packed
from gpusampler.trainers.eval_loader import EvalLoader
from gpusampler.trainers.loader import Loader
from gpusampler.trainers.prepared_loader import prepare_loader
from gpusampler.trainers.transformers import prepare_trainer

__version__ = "0.3.0"

__all__ = [
    "Blocks",
    "CurriculumSampler",
    "DataSampler",
    "Discrete",
    "DistributedDeterministicSampler",
    "DistributedRandomSampler",
    "EvalLoader",
    "Grouped",
    "Linear",
    "Loader",
    "Metric",
    "MixtureSampler",
    "Packed",
    "Padded",
    "Pieces",
    "Preview",
    "PrioritySampler",
    "RateSampler",
    "Root",
    "Source",
    "TokenFiles",
    "Total",
    "Windows",
    "analyze",
    "collate_packed",
    "embed_shuffle",
    "load_metric",
    "prepare_loader",
    "prepare_trainer",
    "preview",
]
