"""How far each source has got at a step. That waits for the stream's own work, and moves nothing."""

from __future__ import annotations

from gpusampler.blend.laps import LapPlace
from gpusampler.blend.stream import BlendStream

_ROWS_AT_ONCE = 1 << 22


def source_figures(stream: BlendStream, seed: int, source: int, step: int, more: int) -> dict[str, float]:
    """Return a source's figures once it has shown `more` samples from the start of a step on."""
    laps, pool = stream.history.laps_at(source, step), stream.schedule.members[source].pool_at(step)
    drawn = _shown_before(stream, seed, source, step, laps)
    unseen = laps.shown + laps.admitted.shown - drawn
    begun = 1 - unseen / pool.shown if laps.remainder and pool.shown else 0
    done = laps.finished + max(begun, 0) + (more and more / pool.shown)
    return {"drawn": drawn + more, "laps": done, "pool": pool.samples}


def shown_samples(stream: BlendStream, seed: int, source: int, laps: LapPlace) -> int:
    """Return how many samples a source has shown."""
    unseen = left = laps.remainder.size if laps.remainder else 0
    if stream.items.reads:
        with stream.backend.aside():
            unseen = sum(
                stream.samples_in(stream.draw_remainder(seed, source, laps, i, min(_ROWS_AT_ONCE, left - i)))
                for i in range(0, left, _ROWS_AT_ONCE)
            )
    return laps.shown + laps.admitted.shown - unseen


def _shown_before(stream: BlendStream, seed: int, source: int, step: int, laps: LapPlace) -> int:
    """Return `shown_samples` for the `laps` at a step, counting on from the last answer if it is near."""
    if not stream.items.reads:
        return shown_samples(stream, seed, source, laps)
    given, shown = stream.history.given(source, step), None
    start = stream.history.start  # which is an answer too, unless a lap was under way
    first = (step + 1 if start.laps[source].remainder else start.step), 0, start.laps[source].shown
    last_step, last_given, last_shown = stream.notes.get((seed, source), first)
    near = given - last_given < min(laps.remainder.size if laps.remainder else 0, _ROWS_AT_ONCE)
    if last_step <= step and given == last_given:
        shown = last_shown
    elif last_step <= step and near:
        drawn = stream.draw_source(seed, source, last_step, last_given, given - last_given)
        shown = None if drawn is None else last_shown + stream.samples_in(drawn)
    shown = shown_samples(stream, seed, source, laps) if shown is None else shown
    stream.notes[seed, source] = step, given, shown
    return shown
