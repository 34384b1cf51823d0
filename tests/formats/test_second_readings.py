"""Tables with a second reading are refused or warned of, and their clean neighbours load silently."""

import pytest

from gpusampler.formats import load_metric
from tests.formats.helpers import refusal

pytest.importorskip("pyarrow")
pytest.importorskip("charset_normalizer")
pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("values", [[0.5, 2.5, 3.5, 4.5], [5, 25, 1, 0]])
@pytest.mark.parametrize("sep", ",;\t")
def test_the_numbered_header_of_pandas_is_no_sample(tmp_path, values, sep):
    pd, path = pytest.importorskip("pandas"), tmp_path / "a.csv"
    for columns in [("abcd", values), (values, "abcd"), ("abcd", values, "efgh")]:
        for index in (False, True):
            pd.DataFrame(list(zip(*columns, strict=True))).to_csv(path, index=index, sep=sep)
            assert load_metric(path).tolist() == values


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("id,0\na,0.5\nb,2.5\n", [0.5, 2.5]),
        ("id;0\na;0,5\nb;2,5\n", [0.5, 2.5]),
        ("0\n0.5\n1.5\n2\n", [0.5, 1.5, 2]),
        ("0\n0.5\ninf\n", [0.5, float("inf")]),
    ],
)
def test_a_zero_above_floats_needs_a_column(write, text, values):
    path = write("a.csv", text)
    assert "row 1: '0' above floats" in refusal(path)
    assert load_metric(path, "0").tolist() == values


@pytest.mark.parametrize(
    ("text", "name", "values"),
    [
        ("0\n512\n77\n130\n", "0", [512, 77, 130]),
        ("id,0\na,512\nb,512\n", "0", [512, 512]),
        ("text,1\na,0.5\nb,2.5\n", "1", [0.5, 2.5]),
        ("text,2024\na,0.5\nb,2.5\n", "2024", [0.5, 2.5]),
    ],
)
def test_a_first_number_that_is_out_of_place_warns(write, text, name, values):
    path = write("a.csv", text)
    with pytest.warns(UserWarning, match=f"was read as a value.*pass column='{name}'") as caught:
        assert load_metric(path).tolist() == [int(name), *values]
    assert [each.filename for each in caught] == [__file__]
    assert load_metric(path, name).tolist() == values


@pytest.mark.parametrize(
    "text", ["loss\n\nerror\n5\n6\n", "seq len\n\n\nerror\n5\n6\n", "text,loss\n\na,error\nb,5\nc,6\n"]
)
def test_a_header_that_may_be_a_broken_value_warns(write, text):
    path = write("a.csv", text)
    with pytest.warns(UserWarning, match="'error', as the header"):
        assert load_metric(path).tolist() == [5, 6]
    assert load_metric(path, "error").tolist() == [5, 6]


@pytest.mark.parametrize("sep", ",;\t")
@pytest.mark.parametrize("top", ["# Intro,0.5", "# Intro,inf", "# Intro,", "#tag,n/a", "# Intro,1\n# note"])
def test_a_comment_that_may_be_a_sample_is_refused(write, top, sep):
    path = write("a.csv", f"{top}\nfoo,1.5\nbar,2\n".replace(",", sep))
    assert "could be a comment or a sample" in refusal(path)


@pytest.mark.parametrize("column", [None, "loss"])
@pytest.mark.parametrize(
    "text",
    [
        'text\tloss\n"Hi, he said\t1\nb\t2\nbye."\t3\nd\t4\n',
        'loss\ttext\n1\t"Hi\n2\tb\n3\tbye."\n4\td\n',
    ],
)
def test_quotation_marks_that_may_merge_rows_are_refused(write, text, column):
    message = refusal(write("a.tsv", text), column)
    assert "ambiguous: it has 2 rows" in message
    assert "and 4 if" in message


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0\n1\n2\n3\n", [0, 1, 2, 3]),
        ("0\n100\n200\n", [0, 100, 200]),
        ("0\n512\n0\n77\n", [0, 512, 0, 77]),
        ("0\n0.5\n1\n1.5\n2\n", [0, 0.5, 1, 1.5, 2]),
        ("0\n0.5\n0\n1.5\n", [0, 0.5, 0, 1.5]),
        ("0.0\n0.5\n1.5\n", [0, 0.5, 1.5]),
        ("a,0\nb,1\nc,2\n", [0, 1, 2]),
        ("a,2\nb,0.5\nc,1.5\n", [2, 0.5, 1.5]),
        ("text,loss\n0,1\nb,2\nc,3\nd,4\ne,5\n", [1, 2, 3, 4, 5]),
        ("text,loss\n,0\nb,2\n", [0, 2]),
        ("text,loss\n# Intro,0.5\nb,2\n", [0.5, 2]),
        ("# made today\na,0.5\nb,2\n", [0.5, 2]),
        ("# seed, 5\n# text,loss\na,0.5\nb,2\n", [0.5, 2]),
        ("Scores of run 7\n\nloss\n5\n6\n", [5, 6]),
        ('text\tloss\n"a\nb"\t1\n"c\td\ne"\t2\n', [1, 2]),
        ('text\tloss\n"a"\t1\n"b"\t2\n', [1, 2]),
    ],
)
def test_clean_neighbours_load_silently(write, text, values):
    assert load_metric(write("a.csv", text)).tolist() == values
