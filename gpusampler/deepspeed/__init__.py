"""Drop-in replacements for DeepSpeed's curriculum sampler and data analyzers.

Only `initialize` needs DeepSpeed itself.
"""

from .analyzer import DataAnalyzer
from .distributed_analyzer import DistributedDataAnalyzer
from .engine import initialize
from .sampler import DeepSpeedDataSampler
from .scheduler import CurriculumScheduler

__all__ = [
    "CurriculumScheduler",
    "DataAnalyzer",
    "DeepSpeedDataSampler",
    "DistributedDataAnalyzer",
    "initialize",
]
