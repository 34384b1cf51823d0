"""Datasets of tokens: files of documents, the two ways to cut them, and their collator."""

from gpusampler.tokens.collate import collate_packed
from gpusampler.tokens.files import TokenFiles
from gpusampler.tokens.pieces import Pieces
from gpusampler.tokens.windows import Windows

__all__ = ["Pieces", "TokenFiles", "Windows", "collate_packed"]
