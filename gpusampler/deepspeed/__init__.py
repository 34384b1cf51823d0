"""Drop-in replacements for DeepSpeed's curriculum sampler and data analyzers."""

from .analyzers import DataAnalyzer, DistributedDataAnalyzer

__all__ = ["DataAnalyzer", "DistributedDataAnalyzer"]
