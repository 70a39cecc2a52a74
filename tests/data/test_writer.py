import datetime as dt
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from levsgl.data.cells import format_cell
from levsgl.data.reader import RecordReader
from levsgl.data.writer import write_table
from levsgl.errors import DataError

SUFFIXES = [".csv", ".jsonl", ".xlsx", ".parquet"]
TEXTS = (
    st.text(st.characters(codec="utf-8", exclude_characters="\x00"), max_size=6)
    | st.text("a ,;\t\r\n\"'=+-@0", max_size=6)
    | st.sampled_from(["007", "1E5", "text", "NA", "TRUE", "<r>a</r>", "_x0041_", "sep=;", "{}"])
)
VALUES = st.sampled_from(
    [
        TEXTS,
        st.integers(),
        st.decimals(-1e6, 1e6, places=3)
        .map(lambda x: float(x) + 0.0005)
        .map(lambda x: round(x, 4)),
        st.booleans(),
        st.dates(),
        st.datetimes().filter(lambda x: x.time() != dt.time()),
        TEXTS | st.integers() | st.dates(),
    ]
)


@st.composite
def generate_tables(draw):
    names = st.text("ab,;=' ", min_size=1, max_size=4).filter(lambda x: x == x.strip())
    columns = ["text", *draw(st.lists(names, max_size=3, unique=True))]
    cells = [TEXTS.filter(str.strip), *(draw(VALUES) | st.none() for _ in columns[1:])]
    return columns, draw(st.lists(st.tuples(*cells), min_size=1, max_size=6))


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(derandomize=True, deadline=None, database=None, max_examples=120)
@given(table=generate_tables())
def test_any_table_reads_back_the_same(tmp_path_factory, suffix, table):
    columns, rows = table
    write_table(path := tmp_path_factory.getbasetemp() / f"table{suffix}", columns, lambda: rows)
    records = list(RecordReader(path, "text"))
    assert [(list(record.fields), record.error) for record in records] == [(columns, None)] * len(
        rows
    )
    assert [list(map(format_cell, record.fields.values())) for record in records] == [
        list(map(format_cell, row)) for row in rows
    ]


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_typed_formats_keep_types(tmp_path, suffix):
    row = ("007", 7, 0.5, True, dt.date(2024, 2, 1), dt.datetime(2024, 2, 1, 9, 30))
    write_table(path := tmp_path / f"a{suffix}", list("abcdef"), lambda: [row])
    [record] = RecordReader(path)
    assert [(type(x), x) for x in record.fields.values()] == [(type(x), x) for x in row]


def test_xlsx_has_no_formula_or_markup_from_text(tmp_path):
    texts = ["=1+1", "{=A1}", "https://example.com", "<r></r></is><f>1+1</f><is><r></r>"]
    write_table(path := tmp_path / "a.xlsx", ["text"], lambda: zip(texts))
    sheet = zipfile.ZipFile(path).read("xl/worksheets/sheet1.xml")
    assert b"<f>" not in sheet and b"hyperlink" not in sheet
    assert [record.fields["text"] for record in RecordReader(path)] == texts


def test_xlsx_refuses_a_cell_that_it_would_truncate(tmp_path):
    with pytest.raises(DataError, match="row 2: xlsx holds at most 32,767 characters"):
        write_table(tmp_path / "a.xlsx", ["text"], lambda: [["x" * 40_000]])
    assert not list(tmp_path.iterdir())
