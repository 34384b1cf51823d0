"""Drop-in replacements for DeepSpeed's curriculum sampler and data analyzers.

Only `initialize` needs DeepSpeed itself.
"""

from gpusampler.deepspeed.analyzer import DataAnalyzer
from gpusampler.deepspeed.distributed_analyzer import DistributedDataAnalyzer
from gpusampler.deepspeed.engine import initialize
from gpusampler.deepspeed.sampler import DeepSpeedDataSampler
from gpusampler.deepspeed.scheduler import CurriculumScheduler

__all__ = [
    "CurriculumScheduler",
    "DataAnalyzer",
    "DeepSpeedDataSampler",
    "DistributedDataAnalyzer",
    "initialize",
]
