import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from levsgl.data.reader import RecordReader
from tests.support.tables import format_csv

# The leading letter excludes empty rows and leading spaces, which the reader skips.
CELL_STRATEGY = st.text('ab ,;\t|"\n', max_size=8).map("x{}".format)


@st.composite
def generate_tables(draw):
    header = ["text", "b", "c"][: draw(st.integers(1, 3))]
    row_strategy = st.lists(CELL_STRATEGY, min_size=len(header), max_size=len(header))
    rows = draw(st.lists(row_strategy, min_size=1, max_size=12))
    return header, rows, draw(st.sampled_from(",;\t" if len(header) > 1 else ","))


def is_ambiguous_row(row, delimiter):
    """Return whether `row` spans lines that could each be a complete row without quoting."""
    lines = delimiter.join(row).split("\n")
    return (
        len(lines) > 1 and lines[0].count(delimiter) == lines[-1].count(delimiter) == len(row) - 1
    )


@pytest.fixture(scope="module")
def csv_path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "table.csv"


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(table=generate_tables())
def test_table_round_trips_csv_writer_output(csv_path, table):
    header, rows, delimiter = table
    assume(not any(is_ambiguous_row(row, delimiter) for row in rows))
    csv_path.write_text(format_csv([header, *rows], delimiter))
    assert [list(record.fields.values()) for record in RecordReader(csv_path, "TEXT")] == rows


def test_single_column_table_preserves_commas(csv_path):
    texts = ["hello, world", "well, well", "yes, and more, too"]
    csv_path.write_text("\n".join(["text", *texts, ""]))
    assert [record.fields["text"] for record in RecordReader(csv_path, "text")] == texts


def test_invalid_row_does_not_affect_other_rows(csv_path):
    csv_path.write_bytes(b'id,text\n1,"never closed\n2,a,b\n3,caf\xe9\n4,fine\n')
    errors = {record.line_number: record.error for record in RecordReader(csv_path, "text")}
    assert errors == {
        2: "invalid quoting (unexpected end of data)",
        3: "3 cells for 2 columns; is a delimiter unquoted?",
        4: "not utf-8 text; save it as UTF-8, or name its encoding with --encoding",
        5: None,
    }


@pytest.mark.parametrize(
    ("text", "columns", "row_count"),
    [
        (",text\n0,card lost\n1,late\n", ["column 1", "text"], 2),
        ("id,text\n1,card lost,\n2,late,\n", ["id", "text"], 2),
        ("text\nhi, card lost\nhello, refund\nwell, late\n", ["text"], 3),
        ("Preis, netto;Text\n1,5;gut\n", ["Preis, netto", "Text"], 1),
        ("Ticket No.,text\n1,late\n", ["Ticket No.", "text"], 1),
        ('id\ttext\n1\t"open\n2\tfine\n3\tis 15"\n', ["id", "text"], 3),
    ],
)
def test_table_with_ambiguous_header_or_quotes_preserves_all_rows(
    csv_path, text, columns, row_count
):
    csv_path.write_text(text)
    table = RecordReader(csv_path)
    assert (table.header.names, len(list(table))) == (columns, row_count)
