"""Metric files: reading what users have, and writing without risk to what is there."""

from gpusampler.formats.load import load_metric

__all__ = ["load_metric"]
