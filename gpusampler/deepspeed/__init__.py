"""Drop-in replacements for DeepSpeed's curriculum sampler and data analyzers.

Only `initialize` needs DeepSpeed itself.
"""

from .analyzers import DataAnalyzer, DistributedDataAnalyzer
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
