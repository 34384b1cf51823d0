"""The preview of a DataSampler, against the batches that it really gives."""

import re
import xml.etree.ElementTree as ET

import numpy as np
import pytest

from gpusampler import DataSampler, Discrete, Grouped, Linear, Metric, Packed, Padded, Source, preview

SIZES = {"web": 6000, "code": 1500, "maths": 300}
BASES = np.cumsum([0, *SIZES.values()])
RANDOM = np.random.default_rng(0)
LENGTHS = RANDOM.lognormal(3.5, 0.7, BASES[-1]).round().clip(2, 250).astype(int)
LOSS = RANDOM.random(SIZES["web"])
WEIGHTS = Discrete([[7, 3, 0], [2, 2, 1]], until=[130])


def blend(batch_size, weights=WEIGHTS, exclude=None, **options):
    web, code, maths = np.split(LENGTHS, BASES[1:-1])
    curriculum = Metric(LOSS, Linear(20, 100, 200, increment=20), by="percentile")
    sources = {
        "web": Source(len(web), lengths=web, metrics=curriculum),
        "code": Source(len(code), lengths=code, exclude=exclude),
        "maths": Source(len(maths), lengths=maths),
    }
    return DataSampler(sources, weights, batch_size=batch_size, grad_accum_steps=4, **options)


def read(plan):
    """Return the steps of the report's columns, and each of its tables as {name: figures}."""
    _, header, *tables = (part.splitlines() for part in str(plan).split("\n\nWarning")[0].split("\n\n"))

    def row(line):
        name, *cells = re.split(r"\s{3,}", line.strip())
        return name, [float(re.sub("[,%<>]", "", cell)) for cell in cells]

    return list(map(int, row(header[0])[1])), {title.strip(): dict(map(row, rows)) for title, *rows in tables}


def check_against_draws(sampler, stop, rule):
    plan, budget = preview(sampler, stop), isinstance(rule, Packed | Padded)
    starts, tables = read(plan)
    assert starts[0] == sampler.step
    assert plan.steps == stop - sampler.step
    batches = []
    while len(batches) < 4 * plan.steps:
        batches += list(sampler)
    for column, (first, end) in enumerate(zip(starts, [*starts[1:], stop], strict=True)):
        own = batches[4 * (first - starts[0]) : 4 * (end - starts[0])]
        indices = np.concatenate(own)
        given = np.bincount(
            np.searchsorted(BASES, indices, "right") - 1, LENGTHS[indices] if budget else None, 3
        )
        before, after = sampler.stats(first), sampler.stats(end)
        for name, share in zip(SIZES, 100 * given / given.sum(), strict=True):
            shares = tables[f"Share of {'tokens' if budget else 'samples'}"]
            assert shares[name][column] == pytest.approx(share, abs=1 if budget else 0.051)
            laps = tables["Laps by the end"][name][column]
            # Padded rows hold from 4 to hundreds of samples, and a small source has only a dozen of them.
            slack = 0.0051 if not budget else 0.02 if isinstance(rule, Packed) else 0.2
            assert laps == pytest.approx(after[f"{name}/laps"], abs=slack)
            assert tables["Pool at the start"][name][column] == before[f"{name}/pool"]
        if budget:
            real = padded = LENGTHS[indices].sum()
            if isinstance(rule, Padded):
                padded = sum(len(batch) * -(-LENGTHS[batch].max() // 8) * 8 for batch in own)
            assert tables["Batches"]["fill"][column] == pytest.approx(100 * real / 1024 / len(own), abs=0.2)
            assert tables["Batches"]["padding"][column] == pytest.approx(100 - 100 * real / padded, abs=0.2)
    assert ("Batches" in tables) == budget
    return starts


RULES = [8, Discrete([4, 12], until=[50]), Packed(1024), Padded(1024, multiple_of=8)]
each_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
pytestmark = pytest.mark.filterwarnings("ignore:batches fill only")


@each_rule
def test_the_report_has_the_figures_of_real_draws(rule):
    assert 130 in check_against_draws(blend(rule), 300, rule)  # a change of weights begins a column


@each_rule
def test_it_goes_on_from_a_takeover(rule):
    sampler = blend(rule, [1, 1, 1], exclude=range(200)).continue_from(blend(rule), step=70, skip=3)
    with pytest.raises(ValueError, match=r"steps must be above 70, .* found 50"):
        preview(sampler, 50)
    check_against_draws(sampler, 300, rule)


def test_groups_and_repeats_count_as_the_sampler_counts_them():
    sources = {name: Source(size, labels=np.arange(size) % 7) for name, size in SIZES.items()}
    grouped = DataSampler(sources, WEIGHTS, batch_size=Grouped(4, groups=2), grad_accum_steps=4)
    check_against_draws(grouped, 200, None)
    check_against_draws(blend(8, repeats=4), 200, None)


def test_a_pass_under_way_is_not_disturbed():
    sampler = blend(Packed(1024))
    batches = iter(sampler)
    taken, state = [next(batches) for _ in range(6)], sampler.state_dict()
    assert str(preview(sampler, 5000)) == str(preview(blend(Packed(1024)), 5000))
    assert sampler.state_dict() == state
    assert [*taken, *batches] == list(blend(Packed(1024)))


def test_by_default_it_covers_the_epoch_of_the_last_change():
    assert preview(DataSampler(100, batch_size=10)).steps == 10
    assert preview(blend(8, steps_per_epoch=90)).steps == 270
    assert preview(DataSampler(100, batch_size=Discrete([10, 20], until=[34]))).steps == 40
    later = DataSampler(100, batch_size=10).continue_from(DataSampler(100, batch_size=10), step=20)
    assert preview(later).steps == 10


def test_a_source_is_warned_of_if_it_repeats_far_more_than_the_rest():
    sampler = DataSampler({"web": 10_000, "tiny": 100}, [1, 1], batch_size=10)
    assert preview(sampler, 80).warnings == []
    plan = preview(sampler, 1000)
    (warning,) = plan.warnings
    assert "'tiny' repeats heavily: it goes through its pool 50.0 times, against 0.99 views" in warning
    assert "Warning: source 'tiny'" in str(plan)
    assert preview(DataSampler([500, 100], batch_size=10), 6000).warnings == []  # 100 plain epochs


def test_a_long_run_of_many_sources_gives_a_short_report():
    sizes = [10**8] * 4980 + [1000] * 20
    plan = preview(DataSampler(sizes, [2] * 6 + [1] * 4994, batch_size=5006), 10**8)
    assert len(plan.warnings) == 20
    assert len(str(plan).splitlines()) < 50
    assert "so do 15 more sources" in str(plan)
    _, tables = read(plan)
    assert tables["Share of samples"]["(4,994 others)"] == [99.8] * 5
    assert tables["Laps by the end"]["5"] == [0.4, 0.8, 1.2, 1.6, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "steps"), [(4, 1), (Padded(64), 50)])
def test_names_stay_text_in_the_report_and_the_picture(tmp_path, batch_size, steps):
    pytest.importorskip("matplotlib")
    names = ["$\\frac{a$", "_hidden", "<b>&", "two\nlines", "e", "f", "small"]
    sources = {name: Source(50, lengths=[8] * 50) for name in names}
    plan = preview(DataSampler(sources, [1] * 6 + [0], batch_size=batch_size), steps)
    plan.plot(tmp_path / "plan.svg")
    texts = set(ET.parse(tmp_path / "plan.svg").getroot().itertext())
    shown = {*names[:3], "'two\\nlines'", "e", "f", "(1 other)"}
    assert shown | {"Laps", "Pool size"} <= texts
    assert ("padding" in texts) == isinstance(batch_size, Padded)
    assert shown == set(next(iter(read(plan)[1].values())))


def test_what_a_blend_does_not_have_or_take_is_named():
    sampler = DataSampler(100, batch_size=10)
    for name in ("views", "never", "exact"):
        with pytest.raises(TypeError, match=f"has no {name}, .*stats"):
            getattr(preview(sampler), name)
    for option in ({"batch_size": 4}, {"weights": np.ones(100)}, {"seed": 1}):
        with pytest.raises(TypeError, match="takes only steps"):
            preview(sampler, **option)
    with pytest.raises(ValueError, match="steps must be above 0"):
        preview(sampler, 0)
    with pytest.raises(TypeError, match="needs batch_size"):
        preview(Metric(LOSS, Linear(20, 100, 10), by="percentile"))


def waiting(rule, steps, **options):
    """Return the preview of four ranks, and the share of the time that they really wait in the cost model."""
    lengths = np.random.default_rng(0).lognormal(7, 1.6, 20_000).clip(8, 32_768).astype(int)
    source = Source(len(lengths), lengths=lengths)
    ranks = [
        DataSampler(source, batch_size=rule, rank=r, world_size=4, grad_accum_steps=2, **options)
        for r in range(4)
    ]

    def cost(batch):
        seen = np.full(len(batch), lengths[batch].max()) if isinstance(rule, Padded) else lengths[batch]
        return seen @ (seen + 24_576)

    work = np.array([list(map(cost, sampler))[: 2 * steps] for sampler in ranks]).reshape(4, -1, 2).sum(2)
    return preview(ranks[1], steps), 100 * (1 - work.mean(0).sum() / work.max(0).sum())


@pytest.mark.filterwarnings("ignore:batches fill only")
@pytest.mark.parametrize("rule", [16, Packed(32_768), Padded(32_768)], ids=str)
def test_waits_are_those_of_the_ranks_with_and_without_balance(rule, tmp_path):
    plan, waits = waiting(rule, 140)
    said = list(map(float, re.findall(r"([\d.]+)%", str(plan).split("Ranks wait for the slowest")[1])[:3]))
    balanced = [waiting(rule, 140, balance=steps) for steps in (1, 10)]
    assert said == pytest.approx([waits, *(real for _, real in balanced)], abs=1.5)
    assert said[2] < said[0] / 2
    assert np.mean(read(balanced[1][0])[1]["Ranks wait"]["as it is"]) == pytest.approx(
        balanced[1][1], abs=1.5
    )
    plan.plot(tmp_path / "waits.svg")
    assert {"Ranks wait", "balance=10"} <= set(ET.parse(tmp_path / "waits.svg").getroot().itertext())


@pytest.mark.parametrize("options", [{}, {"world_size": 2, "rank": 0, "repeats": 2}], ids=str)
def test_there_are_no_waits_where_balance_is_of_no_use(options):
    assert "wait" not in str(preview(blend(4, **options), 50))


def test_one_length_with_a_fraction_leaves_the_waits_as_they_are():
    lengths = np.random.default_rng(0).lognormal(7, 1.6, 20_000).clip(8, 32_768).round()
    found = []
    for first in (100, 100.5):
        lengths[0] = first
        source = Source(len(lengths), lengths=lengths)
        plan = preview(DataSampler(source, [1], batch_size=Packed(32_768), rank=0, world_size=8), 150)
        found.append(np.mean(read(plan)[1]["Ranks wait"]["as it is"]))
    assert found[1] == pytest.approx(found[0], abs=3)
