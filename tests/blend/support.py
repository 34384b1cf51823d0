"""Real samplers for the model's jobs."""

import itertools
import json

from gpusampler import DataSampler, Metric, Pieces, Source, Windows


def dataset(cut):
    """Each token is its own offset among all documents."""
    ends = itertools.pairwise(itertools.accumulate(cut.documents, initial=0))
    documents = [list(range(*each)) for each in ends]
    if cut.overlap is None:
        return Pieces(documents, cut.length)
    return Windows(documents, cut.length, overlap=cut.overlap)


def build(job, world_size=1, rank=0, **options):
    sources = {
        name: Source(
            dataset(data.cut) if data.cut else data.size,
            ids=data.ids,
            exclude=data.exclude,
            metrics={f"m{i}": Metric(v, s, by=by) for i, (v, s, by) in enumerate(data.metrics)} or None,
            lengths=None if data.cut else data.lengths,
            labels=data.labels,
            shuffle=data.shuffle,
        )
        for name, data in job.sources.items()
    }
    return DataSampler(
        sources,
        job.weights,
        batch_size=job.batch_size,
        temperature=job.temperature,
        repeats=job.repeats,
        grad_accum_steps=job.accumulation(world_size),
        split_batches=job.split_batches,
        exact_epochs=job.exact_epochs,
        balance=job.balance,
        rank=rank,
        world_size=world_size,
        **{"seed": job.seed, "steps_per_epoch": job.steps_per_epoch, **options},
    )


def saved(holder):
    return json.loads(json.dumps(holder.state_dict()))


def endless(sampler):
    """Iterate over one pass after another."""
    return itertools.chain.from_iterable(itertools.repeat(sampler))


def steps(sampler, start, stop):
    return [sampler.batch_at(step).tolist() for step in range(start, stop)]


def side_by_side(samplers):
    """Return one pass of all ranks, which must have equally many batches: a list for each micro-batch."""
    return list(map(list, zip(*samplers, strict=True)))
