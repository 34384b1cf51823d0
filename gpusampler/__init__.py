"""Index samplers for distributed PyTorch training, computed on the GPU, with exact resume."""

__version__ = "0.1.0"
