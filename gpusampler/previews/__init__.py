"""What a curriculum will do, worked out before any of it is drawn."""

from gpusampler.previews.report import Preview, preview

__all__ = ["Preview", "preview"]
