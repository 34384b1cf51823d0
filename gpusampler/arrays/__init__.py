"""Any column that a user passes, from NumPy, torch, pandas, Arrow or Hugging Face, as a tensor."""

from gpusampler.arrays.labels import Labels, as_labels
from gpusampler.arrays.lengths import as_lengths
from gpusampler.arrays.vectors import MAX_VALUES, as_column, as_vector, is_sized

__all__ = ["MAX_VALUES", "Labels", "as_column", "as_labels", "as_lengths", "as_vector", "is_sized"]
