"""From a dataset to metric values: a map over its batches, a reduce to id order, and the output folder."""

from gpusampler.analysis.run import analyze
from gpusampler.analysis.totals import Total

__all__ = ["Total", "analyze"]
