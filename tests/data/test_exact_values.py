"""Values and column names that a conversion could alter without an error."""

import pandas
import pytest

import levsgl
from levsgl.data.cells import format_cell
from levsgl.data.reader import RecordReader
from levsgl.data.writer import write_table
from tests.support.data import NOUL


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_numbers_come_back_as_they_went_in(tmp_path, suffix):
    values, path = [0.1 + 0.2, float("inf"), 2**60 + 1], tmp_path / f"table{suffix}"
    write_table(path, ["a", "b", "c"], lambda: [values])
    [record] = RecordReader(path)
    assert list(map(format_cell, record.fields.values())) == list(map(str, values))
    assert suffix != ".parquet" or list(record.fields.values()) == values


def test_column_may_be_named_by_a_number():
    frame = pandas.DataFrame({0: ["text"], 1: ["other"], "q": [True]})
    assert levsgl.read_tasks(frame, questions=NOUL, column=0)[0].state == "text"


def test_short_row_is_reported_with_its_line(tmp_path, capsys):
    (tmp_path / "in.csv").write_text("id,text,team\n1,a,x\n2,b,y\n3,c,x\n4,first\nsecond,y\n")
    list(RecordReader(tmp_path / "in.csv"))
    assert "line 5: 2 cells for 3 columns" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "is_reported"),
    [
        ('id,text\n1,"Great, really\n2,terrible, no\n3,nice, 5"\n4,fine\n', True),
        ('text\n"Great\nterrible\nnice 5"\nfine\n', True),
        ('id,text\n1,"Dear all,\nit is late, again.\nYours, a customer"\n2,fine\n', False),
    ],
)
def test_quoted_lines_that_could_be_rows_are_reported(tmp_path, capsys, text, is_reported):
    (tmp_path / "in.csv").write_text(text)
    assert len(list(RecordReader(tmp_path / "in.csv", "text"))) == 2
    assert ("line 2: reading a quoted cell" in capsys.readouterr().err) == is_reported


def test_empty_label_is_reported_where_it_may_mean_none_of_these(capsys):
    questions = {"team": {"type": "choice", "criteria": {"a": None, "none of these": None}}}
    rows = [{"text": "x", "team": "a"}, {"text": "y", "team": None}]
    assert len(levsgl.read_tasks(rows, questions=questions, column="text")) == 1
    assert "1 empty labels of 'team'" in capsys.readouterr().err
