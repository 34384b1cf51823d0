"""The options of a job by name, and which of them the manual lets go together."""

import itertools

from gpusampler import Blocks, Discrete, Grouped, Packed, Padded


def _rule(job, name):
    return getattr(job.rule, name, None)


OF_A_SOURCE = {
    "ids": lambda data: data.ids is not None,
    "exclude": lambda data: data.exclude is not None,
    "metrics": lambda data: data.metrics,
    "shuffle=False": lambda data: data.shuffle is False,
    "Blocks": lambda data: isinstance(data.shuffle, Blocks),
    "tuple labels": lambda data: data.labels and isinstance(data.labels[0], tuple),
    "lengths in seconds": lambda data: any(length % 1 for length in data.lengths),
    "Pieces": lambda data: data.cut and data.cut.overlap is None,
    "Windows": lambda data: data.cut and data.cut.overlap is not None,
}
OF_THE_JOB = {
    "an int": lambda job: not job.rule,
    "Packed": lambda job: isinstance(job.rule, Packed),
    "Padded": lambda job: isinstance(job.rule, Padded),
    "Grouped": lambda job: isinstance(job.rule, Grouped),
    "ramp": lambda job: isinstance(job.batch_size, Discrete),
    "rows": lambda job: isinstance(_rule(job, "rows"), int) and job.rule.rows > 1,
    "rows that warm up": lambda job: isinstance(_rule(job, "rows"), Discrete),
    "mix_lengths": lambda job: _rule(job, "mix_lengths"),
    "multiple_of": lambda job: _rule(job, "multiple_of") not in (None, 1),
    "max_samples": lambda job: _rule(job, "max_samples"),
    "max_tokens in seconds": lambda job: job.budget and job.budget.max_tokens % 1,
    "distinct": lambda job: job.distinct,
    "equal_labels": lambda job: _rule(job, "equal_labels"),
    "size by label": lambda job: isinstance(_rule(job, "size"), dict),
    "weights": lambda job: isinstance(job.weights, dict),
    "weights that change": lambda job: isinstance(job.weights, Discrete),
    "temperature": lambda job: job.temperature != 1,
    "repeats": lambda job: job.repeats > 1,
    "steps_per_epoch": lambda job: job.steps_per_epoch,
    "split_batches": lambda job: job.split_batches,
    "exact_epochs": lambda job: job.exact_epochs,
    "balance": lambda job: job.balance == 1,
    "balance in stretches": lambda job: (job.balance or 0) > 1,
}
OPTIONS = [*OF_THE_JOB, *OF_A_SOURCE]
RULES = ["an int", "Packed", "Padded", "Grouped"]

_NEEDS_ONE_OF = {
    "ramp": ["an int"],
    **dict.fromkeys(["rows", "rows that warm up", "mix_lengths"], ("Packed",)),
    "multiple_of": ["Padded"],
    **dict.fromkeys(["max_samples", "max_tokens in seconds"], ("Packed", "Padded")),
    **dict.fromkeys(["distinct", "size by label", "tuple labels"], ("Grouped",)),
    "equal_labels": ["distinct"],
}
_ONE_ARGUMENT = [
    RULES,
    ["rows", "rows that warm up"],
    ["weights", "weights that change"],
    ["balance", "balance in stretches"],
]
_REFUSES = {
    "Packed": ["repeats", "shuffle=False", "Blocks", "split_batches"],
    "Padded": ["repeats", "shuffle=False", "Blocks", "split_batches"],
    "Grouped": ["repeats", "shuffle=False", "Blocks", "metrics"],
    "distinct": ["size by label"],
    "exact_epochs": [
        *["weights", "weights that change", "temperature", "metrics", "repeats", "ramp"],
        *["rows that warm up", "distinct", "split_batches", "steps_per_epoch"],
    ],
    **dict.fromkeys(["balance", "balance in stretches"], ("repeats", "shuffle=False", "Grouped")),
}


def options_of(job):
    of_sources = {name for name, has in OF_A_SOURCE.items() if any(map(has, job.sources.values()))}
    return of_sources | {name for name, has in OF_THE_JOB.items() if has(job)}


def refused(options):
    return [(a, b) for a in _REFUSES if a in options for b in _REFUSES[a] if b in options]


def ways_to_write(options):
    """Return the smallest sets of options that have these, what they need, and a batch size."""
    if any(len(options & set(each)) > 1 for each in _ONE_ARGUMENT):
        return []
    for choices in [*(needs for name, needs in _NEEDS_ONE_OF.items() if name in options), RULES]:
        if options.isdisjoint(choices):
            return [way for choice in choices for way in ways_to_write(options | {choice})]
    return [options]


def allowed_ways(options):
    return [way for way in ways_to_write(set(options)) if not refused(way)]


def pairs_in(options):
    return set(itertools.combinations(sorted(options), 2))


def random_options(random, wanted=(), among=OPTIONS, share=0.25):
    """Return the wanted options with some others that may go with them."""
    options = random.choice([way for way in allowed_ways(wanted) if way <= set(among)])
    for name in random.sample(among, len(among)):
        if random.random() < share and options | {name} in allowed_ways(options | {name}):
            options = options | {name}
    return options
