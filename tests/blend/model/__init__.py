"""The DataSampler stream of docs/streams.md, item by item, in lists and Python ints.

Of ours it uses only schedules and the arguments of rules.
"""

from tests.blend.model.jobs import Cut, Data, Job, at
from tests.blend.model.members import first_steps, kept, longest
from tests.blend.model.run import Model

__all__ = ["Cut", "Data", "Job", "Model", "at", "first_steps", "kept", "longest"]
