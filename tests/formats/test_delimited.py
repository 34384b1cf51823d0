import csv
import gzip
import io
import itertools
import re
import warnings

import numpy as np
import pytest
import torch

from gpusampler.formats import load_metric
from tests.formats.helpers import refusal

pytest.importorskip("pyarrow")
pytest.importorskip("charset_normalizer")
pytestmark = pytest.mark.filterwarnings("error")

LOSS = [1.25, 0.5, 1234.75, -2.5]
CLEAN = "name,loss\ncafé,1.25\nb,0.5\nc,1234.75\nd,-2.5\n"
BARE = "1.25\n0.5\n1234.75\n-2.5\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")

SAME = {
    "clean": CLEAN,
    "mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "csv module on windows": CLEAN.replace("\n", "\r\r\n"),
    "no last newline": CLEAN.strip(),
    "dos end mark": CLEAN + "\x1a",
    **{name: CLEAN.encode(name) for name in ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]},
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "quoted decimal commas": 'name,loss\na,"1,25"\nb,"0,5"\nc,"1234,75"\nd,"-2,5"\n',
    "excel hint": "sep=;\n" + GERMAN,
    "thousands commas": CLEAN.replace("1234.75", '"1,234.75"'),
    "thousands points": GERMAN.replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1234", "1\u202f234"),
    "thousands apostrophes": CLEAN.replace("1234", "1'234"),
    "signs and exponents": "name,loss\na,+1.25\nb,.5\nc,1.23475E+03\nd,\u22122.5\n",
    "header case and spaces": CLEAN.replace("name,loss", " Name , LOSS\u00a0"),
    "padded cells": CLEAN.replace(",", " ,  "),
    "padded quotes": '"name", "loss"\n"a", "1.25"\n"b", "0.5"\n"c", "1234.75"\n"d", "-2.5"\n',
    "title": "Scores\n" + CLEAN,
    "title with delimiters": "Scores, by sample, final\nExported 2024-05-01\n\n" + CLEAN,
    "padded title": "Scores of run 7,\n,\n" + CLEAN,
    "title that is the column's name": "Loss,\n" + CLEAN,
    "title above semicolons": "Scores, final\n\n" + GERMAN,
    "comments": "# model: gpt2\n# seed, 5\n" + CLEAN,
    "leading empty lines": "\n\n" + CLEAN,
    "trailing empty rows": CLEAN + '\n,\n  \n"",""\n' * 2000,
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "trailing delimiters below the header": CLEAN.replace("5\n", "5,\n"),
    "trailing delimiter in the header": CLEAN.replace("loss", "loss,"),
    "line breaks in a cell": CLEAN.replace("b,", '"b,1\n\n""x"",2\n",'),
    "line breaks in the last cell": 'loss,name\n1.25,a\n0.5,b\n1234.75,c\n-2.5,"d\n\n"\n\n',
    "inch mark": CLEAN.replace("b,", '5" disk,'),
    "tsv that never quotes": CLEAN.replace(",", "\t").replace("b", '"b').replace("c\t", 'c" x\t'),
    "nul in text": CLEAN.replace("b", "b\0"),
    "very long cell": CLEAN.replace("b", "b" * 2_500_000),
    "a sample named total": CLEAN.replace("d,", "total,"),
    "pandas index": ",loss\n0,1.25\n1,0.5\n2,1234.75\n3,-2.5\n",
    "one column": "loss\n" + BARE,
    "one column with decimal commas": "loss\n" + BARE.replace(".", ","),
    "one column with a typeset minus": "loss\n" + BARE.replace("-", "\u2212"),
    "one column with a title": "Scores, final\n\nloss\n" + BARE.replace(".", ","),
    "savetxt header": "# made today\n# loss\n" + BARE,
}


@pytest.mark.parametrize("column", [None, "loss"])
@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them(write, name, column):
    values = load_metric(write("a.csv", SAME[name]), column)
    assert (values.dtype, values.tolist()) == (torch.float64, LOSS)


@pytest.mark.parametrize("name", ["a.txt", "a.CSV", "a.tsv", "a", "a.csv.gz"])
@pytest.mark.parametrize("text", [BARE, "\ufeff" + BARE.replace("\n", " \r\n") + "\r\n", CLEAN[10:]])
def test_files_without_a_header(write, name, text):
    content = gzip.compress(text.encode()) if name.endswith(".gz") else text
    assert load_metric(write(name, content)).tolist() == LOSS


@pytest.mark.parametrize(
    ("text", "dtype", "values"),
    [
        (f"n\n{2**53 + 1}\n-{2**63}\n", torch.int64, [2**53 + 1, -(2**63)]),
        (f"n\n{2**64 - 1}\n0\n", torch.uint64, [2**64 - 1, 0]),
        (f"n\n +{2**53 + 1}\n007\n", torch.int64, [2**53 + 1, 7]),
        ("n\n+5\n6\n", torch.int64, [5, 6]),
        ("0\n5\n3\n", torch.int64, [0, 5, 3]),
        ("7", torch.int64, [7]),
        ('a,n\nx,"1,234,567"\ny,"1,234"\n', torch.int64, [1234567, 1234]),
        (f"n\n{2**60}\n0.5\n-inf\n1e300\n", torch.float64, [2.0**60, 0.5, -np.inf, 1e300]),
        ("a;n\nx;1,234\ny;2\n", torch.float64, [1.234, 2.0]),
        ("a;n\nx;1.234\ny;2.345\n", torch.float64, [1.234, 2.345]),
        ("a,n\nx,1.234\ny,2\n", torch.float64, [1.234, 2.0]),
        ("n\n1.300\n25.000\n", torch.float64, [1.3, 25.0]),
        ("n\n1.300\n2\n0.125\n", torch.float64, [1.3, 2.0, 0.125]),
        ("error\n1\n2\n", torch.int64, [1, 2]),
    ],
)
def test_numbers_are_exact(write, text, dtype, values):
    result = load_metric(write("a.csv", text))
    assert (result.dtype, result.tolist()) == (dtype, values)


@pytest.mark.parametrize(
    ("text", "column", "cause"),
    [
        (CLEAN.replace("0.5", ""), None, "row 3, column 'loss': the cell is empty"),
        (CLEAN.replace("1.25", ""), None, "row 2, column 'loss': the cell is empty"),
        (CLEAN.replace("-2.5", ""), None, "row 5, column 'loss': the cell is empty"),
        (CLEAN.replace("b,0.5", ",\nb,0.5"), None, "row 3, column 'loss': the cell is empty"),
        (CLEAN.replace("b,0.5", "\nb,0.5"), None, "row 3, column 'loss': the cell is empty"),
        (CLEAN.replace("b,0.5", " \nb,0.5"), None, "row 3 has 1 cell where the others have 2: it is empty"),
        ("Scores\n\n" + CLEAN.replace("0.5", "oops"), None, "row 5, column 'loss': 'oops' is not a number"),
        (CLEAN.replace("1.25", "oops"), None, "row 2, column 'loss': 'oops' is not a number"),
        (CLEAN.replace("1.25", "#DIV/0!"), None, "row 2, column 'loss': the value is missing ('#DIV/0!')"),
        (CLEAN.replace("0.5", "NaN"), None, "row 3, column 'loss': the value is missing ('NaN')"),
        (CLEAN.replace("0.5", "5%"), None, "row 3, column 'loss': '5%' is not a number"),
        (CLEAN.replace("0.5", "1e999"), None, "row 3, column 'loss': '1e999' is too large"),
        (CLEAN.replace("0.5", "0,5"), None, "row 3 has 3 cells where the others have 2"),
        (CLEAN + CLEAN, "loss", "row 6, column 'loss': 'loss' is not a number"),
        (CLEAN[10:] + CLEAN, "loss", "row 1 above it holds values"),
        (CLEAN + "Total,1234\n", None, "row 6 ('Total') looks like a summary"),
        (CLEAN + "e", None, "row 6 has 1 cell where the others have 2: it is empty or truncated"),
        (CLEAN + 'e,"1.2', None, "line 6: a quoted cell is never closed"),
        ((CLEAN + 'e,"1.2').replace(",", "\t"), None, "line 6: a quoted cell is never closed"),
        (CLEAN.replace("b", '"b').replace("c,", '"c",'), None, "line 3: a quotation mark does not enclose"),
        ('loss,text\n1,a\n2,"b\n3,c\n', None, "line 3: a quoted cell is never closed"),
        ("id,size,loss\n1,2\n3,4\n", "loss", "row 1 has 3 cells where the others have 2"),
        ("name,loss\na,1,5\nb,2,5\n", "loss", "row 1 has 2 cells where the others have 3"),
        ("size,loss\n1\n2\n", "loss", "row 2 has 1 cell where the others have 2"),
        ("size,loss\n1\n2\n", None, "it names more columns than the rows below hold"),
        (GERMAN.replace("0,5", "0.5"), None, "row 3, column 'loss': '0.5' uses another decimal mark"),
        ('a,n\nx,12\ny,"1,534"\n', None, "row 3, column 'n': '1,534' could be 1.534 or 1534"),
        ("a\tn\nx\t12\ny\t1.300\n", None, "row 3, column 'n': '1.300' could be 1.300 or 1300"),
        ("n\n0,5\n1,\n2,7\n", None, "could follow a row name"),
        ("a;n\nx;12\ny;1.534\n", None, "row 3, column 'n': '1.534' could be 1.534 or 1534"),
        ("a;n\n0,5;1.534\n", "n", "row 2, column 'n': '1.534' could be 1.534 or 1534"),
        (f"n\n0.5\n{2**53 + 1}\n", None, "row 3, column 'n': no 64-bit type"),
        (f"n\n-1\n{2**64 - 1}\n", None, "row 3, column 'n': no 64-bit type"),
        ("n\n1\n0xFFFFFFFFFFFFFFFF\n", None, "row 3, column 'n': '0xFFFFFFFFFFFFFFFF' is not a number"),
        ("1\n\n2\n", None, "row 2: the cell is empty"),
        ("\n1\n2\n", None, "row 1: the cell is empty"),
        ("loss\n\n1\n2\n", None, "row 2, column 'loss': the cell is empty"),
        ('loss\n1\n""\n', None, "row 3, column 'loss': the cell is empty"),
        ("n/a\n1\n2\n", None, "row 1: the value is missing"),
        ("#N/A\n1\n2\n", None, "row 1: the value is missing"),
        ("about 1.25\n1\n2\n", None, "row 1: 'about 1.25' is not a number"),
        ("1.2x\n1\n2\n", None, "row 1: '1.2x' is not a number"),
        ("a,\nb,1\nc,2\n", None, "row 1: the cell is empty"),
        ("loss\noops\n1\n", None, "'oops' is not a number; if row 2 is the header, pass column='oops'"),
        ("my loss\nNA\n1\n", None, "row 2, column 'my loss': the value is missing"),
        ("0\n1.5\n2.0\n", None, "the header that pandas gives"),
        ("1,5\n2,25\n", None, "one name if the commas are decimal"),
        ("n\n1 234\n2 345\n", None, "row 2: the space could separate thousands or columns"),
        ("id n\n1 234\n2 345\n", None, "pass column= with one of 'id', 'n'"),
        ("# a b\n1 2\n3\n5 6\n", "a", "row 3 has 1 cell where the others have 2"),
        ("# a b\n1 2\n3 nan\n", "b", "row 3, column 'b': the value is missing"),
        (BARE, "loss", "no header names it"),
        ("id,text,loss\n0,a,1\n1,b,2\n", None, "pass column= with one of 'id', 'loss'"),
        ("size,loss\n5,1\n6,oops\n", None, "pass column= with one of 'size', 'loss'"),
        ("id,loss\n0,\n1,\n", None, "looks like a row id"),
        ("loss,Loss \n1,2\n", "LOSS", "fits 2 columns"),
        (CLEAN, "size", "no column 'size'; found 'name', 'loss'"),
        ("a,b\nx,y\n", None, "no column holds numbers"),
        ("name,loss\n", None, "no values"),
        ("", None, "no values"),
        (",".join(["1"] * 20000), None, "more than 16384 cells"),
        (b"PK\3\4\x14\0\6\0\x08\0\0\0", None, "not text"),
        (CLEAN.encode("utf-16")[:-1], None, "truncated"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_broken_and_ambiguous_files(write, text, column, cause):
    assert cause in refusal(write("a.csv", text), column)


def test_column_settles_a_doubtful_header(write):
    path = write("a.csv", "My scores\nloss\n" + BARE)
    with pytest.warns(UserWarning, match="took row 2, 'loss', as the header"):
        assert load_metric(path).tolist() == LOSS
    assert load_metric(path, "loss").tolist() == LOSS
    assert load_metric(write("b.csv", "Scores\nloss\n" + BARE), "loss").tolist() == LOSS
    assert load_metric(write("c.csv", "id,2023,2024\na,1,2\nb,3,4\n"), "2024").tolist() == [2, 4]


def test_what_pandas_and_numpy_write(tmp_path):
    pd = pytest.importorskip("pandas")
    values, path = np.random.default_rng(0).normal(size=50) ** 9, tmp_path / "a.csv"
    frame = pd.DataFrame({"text": ['say "a,\nb"'] * 50, "loss": values})
    for save, column in [
        (lambda: frame.to_csv(path), None),
        (lambda: frame.to_csv(path, sep=";", decimal=",", encoding="utf-8-sig", index=False), None),
        (lambda: frame.to_csv(path, sep="\t", encoding="utf-16", quoting=csv.QUOTE_ALL), "loss"),
        (lambda: pd.Series(values).to_csv(path), None),
        (lambda: pd.Series(values).to_csv(path, index=False), "0"),
        (lambda: np.savetxt(path, values), None),
        (lambda: np.savetxt(path, np.c_[-values, values], delimiter=",", header="gain,loss"), "loss"),
    ]:
        save()
        assert load_metric(path, column).tolist() == values.tolist()


def test_the_forms_combine(write):
    forms = itertools.product(",;\t", ".,", ["", "Run 7, final\n\n"], ["\n", "\r\n"], [0, csv.QUOTE_ALL])
    for delimiter, mark, title, newline, quoting in forms:
        text = io.StringIO()
        rows = [[i, "a;b,\tc", str(value).replace(".", mark)] for i, value in enumerate(LOSS)]
        writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", quoting=quoting)
        writer.writerows([["Id", "Text", " Loss"], *rows, ["", "", ""]])
        content = ("\ufeff" + title + text.getvalue()).replace("\n", newline)
        assert load_metric(write("a.csv", content), "loss").tolist() == LOSS, content


def test_faults_far_into_a_file_are_found_in_their_row(write):
    n = 150_000  # several of Arrow's blocks
    head = "text,n\n" + "".join(f'"some\ntext",{i}\n' for i in range(n))
    assert load_metric(write("a.csv", head + "x,0.5\n")).tolist() == [*range(n), 0.5]
    assert f"row {n + 2}, column 'n': 'oops'" in refusal(write("a.csv", head + "x,oops\nx,1\n"))
    assert f"row {n + 2} has 3 cells" in refusal(write("a.csv", head + "x,1,2\nx,1\n"))


@pytest.mark.parametrize("column", [None, "n"])
@pytest.mark.parametrize(
    "rows",
    [
        ["0,512", "1,77", "2,130"],
        ["7,512", "3,77", "41,130"],
        ["0,5", "1,7", "2,3", "0,4", "1,9"],
        ["1,512.5", "2,771.25"],
        ['"1",512', '"2",77'],
        [f"{i},{i % 7}" for i in range(2000)],
    ],
    ids=["counted", "filtered", "joined", "like thousands", "quoted by R", "long"],
)
def test_row_names_are_not_the_whole_part_of_a_number(write, rows, column):
    for end in ("", "\n"):
        assert "could follow a row name" in refusal(write("a.csv", "\n".join(["n", *rows]) + end), column)
    named = write("a.csv", "\n".join([",n", *rows]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the order of the names
        assert load_metric(named, column).tolist() == [float(row.split(",")[1]) for row in rows]


@pytest.mark.parametrize("rows", [["0,5", "1,05"], ["0,5", "0,25", "3,5"], ["0,5", "1"], ['"0,5"', '"1,5"']])
def test_decimal_commas_that_cannot_follow_row_names(write, rows):
    values = [float(row.strip('"').replace(",", ".")) for row in rows]
    assert load_metric(write("a.csv", "\n".join(["n", *rows]))).tolist() == values


@pytest.mark.parametrize("fmt", ["%.18e", "%d", "%8.2f"])
@pytest.mark.parametrize(
    "options",
    [{"header": "a n"}, {"header": "a, n"}, {"header": "run 7\na n"}, {"header": "a n", "comments": ""}],
)
def test_the_columns_of_savetxt(tmp_path, fmt, options):
    np.savetxt(tmp_path / "a.txt", [[1, 234], [-2, 345], [3, 100]], fmt, **options)
    assert load_metric(tmp_path / "a.txt", "a").tolist() == [1, -2, 3]
    assert load_metric(tmp_path / "a.txt", "n").tolist() == [234, 345, 100]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1251", "это текст"), ("cp1250", "zażółć ť"), ("shift_jis", "これは、文です。"), ("gbk", "你好世界")],
)
@pytest.mark.parametrize("rows", [3, 4, 300])
def test_text_in_any_code_page_leaves_the_numbers_alone(write, encoding, text, rows):
    content = "text,n\n" + "".join(f"{text},{i}\n" for i in range(rows))
    assert load_metric(write("a.csv", content.encode(encoding))).tolist() == list(range(rows))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("rows", [2, 300])
def test_a_name_that_is_not_ascii(write, encoding, rows):
    content = "Größe\n" + "5.258\n" * rows
    assert load_metric(write("a.csv", content.encode(encoding)), "Größe").tolist() == [5.258] * rows


def test_a_total_with_no_label_is_refused(tmp_path):
    (tmp_path / "sum.csv").write_text("id,loss\n0,1.5\n1,2.25\n2,4\n,7.75\n")
    with pytest.raises(ValueError, match=r"row 5 \(no id\) looks like a summary"):
        load_metric(tmp_path / "sum.csv", "loss")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", " \n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("utt2num_frames", "talk_a 378\ntalk_b 344\ntalk_c 1278\n"),
        ("utt2dur", "103-1240-0000  378.0\n103-1240-0001 344\n1e5x 1.278e3"),
        ("train.tsv", "/data/Libri Speech-1.0\n1/a b.flac\t378\n1/b.flac\t344\n2/c.flac\t1278\n"),
        ("train.tsv", "C:\\audio\t\n1.flac\t378\n2.flac\t344\n3.flac\t1278\n"),
        ("train.tsv", "/\n/1/a.flac\t378\n/1/b.flac\t344\n/2/c.flac\t1278\n"),
    ],
)
def test_the_length_files_of_kaldi_and_fairseq(write, name, text, line_end):
    assert load_metric(write(name, text.replace("\n", line_end))).tolist() == [378, 344, 1278]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a 378\nb 344\nc\nd 12\n", "row 3 has 1 cell"),
        ("a 378\nb 344\nc", "no numbers"),
        ("a 378\nb 344\n12\n", "row 1"),
        ("a 378\nb 344\nc 1 2\n", "row 3 has 3 cells"),
        ("a 378\nb 344\n\nd 12\n", "row 3"),
        ("a 378\nb 344\nTotal 722\n", "summary"),
        ("a\nb 344\nc 12\n", "row|no numbers"),
        ("1/a.flac\n1/b.flac\t344\n2/c.flac\t1278\n", "row 1 has 1 cell"),
        ("/1/a.flac\n/1/b.flac\t344\n/2/c.flac\t1278\n", "row 1 has 1 cell"),
        ("/data\n1/a.flac\tn/a\n1/b.flac\t344\n", "row 2: the value is missing"),
        ("/data\n1/a.flac\t378\n1/b.flac\n2/c.flac\t1278\n", "row 3 has 1 cell"),
    ],
)
def test_no_broken_row_of_theirs_is_passed_over(write, text, cause):
    assert re.search(cause, refusal(write("lengths.tsv", text)))


@pytest.mark.parametrize(
    "table", ["text\tloss\na b\t0.5\nc d\t2\n", "text,loss\na b,0.5\nc d,2\n", "mean loss\n0.5\n2\n"]
)
def test_a_title_may_look_like_the_rows_of_kaldi(write, table):
    assert load_metric(write("scores.txt", f"seed 3\nlr 0.1\n\n{table}")).tolist() == [0.5, 2]
