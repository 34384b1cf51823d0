"""Keeps the names under which batch rules are pickled, as they are among a trainer's hyperparameters.

`torch.load` matches its safe globals by module and name, so a rule must also go on reporting that module.
"""

import sys

from gpusampler.items.grouped import Grouped
from gpusampler.items.packed import Packed
from gpusampler.items.padded import Padded

__all__ = ["Grouped", "Packed", "Padded"]

for _rule in (Grouped, Packed, Padded):
    _name = f"{__name__}.{_rule.__name__.lower()}"
    sys.modules[_name], _rule.__module__ = sys.modules[_rule.__module__], _name
