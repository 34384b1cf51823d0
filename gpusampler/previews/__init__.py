"""What a sampler will do, worked out before training."""

from gpusampler.previews.report import Preview, preview

__all__ = ["Preview", "preview"]
