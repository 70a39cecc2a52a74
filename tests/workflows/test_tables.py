"""`levsgl batch` and `levsgl.label_rows` on each kind of table."""

import datetime as dt
import decimal
import json
import threading

import narwhals as nw
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import levsgl
from levsgl.data.cells import format_cell
from levsgl.data.reader import RecordReader
from levsgl.errors import EngineError
from tests.support.data import COLOUR_QUESTION, NOUL
from tests.support.profiles import run_command
from tests.support.scripted import build_scripted_decider

QUESTIONS = {"colour": COLOUR_QUESTION, **NOUL}
SUFFIXES = [".csv", ".jsonl", ".xlsx", ".parquet"]


@pytest.fixture
def decider(chat_template):
    return build_scripted_decider(chat_template, lambda _, x: 3 if x in ("blue", "no") else 1)


@pytest.fixture
def run(decider, tmp_path):
    """Runs a command on in.csv, and returns its status, its output and its prompts' states."""
    (tmp_path / "q.json").write_text(json.dumps(QUESTIONS))

    def run_with_states(command, *arguments, source="in.csv"):
        decider.engine.batches.clear()
        questions = ("--questions", tmp_path / "q.json")
        status, output = run_command(decider, command, tmp_path / source, *questions, *arguments)
        prompts = [decider.engine.decode(x[0].prefix + x[0].suffix) for x in decider.engine.batches]
        return status, output, [prompt for prompt in prompts if "row" in prompt]

    return run_with_states


def read_rows(path):
    return [{k: format_cell(v) for k, v in record.fields.items()} for record in RecordReader(path)]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_output_keeps_the_cells_and_reads_back_as_model_labels(run, tmp_path, suffix):
    (tmp_path / "in.csv").write_text("id,text\n007,  =row 1\n12345678901234567890,text row\n")
    output_path = tmp_path / f"out{suffix}"
    assert run("batch", "--column", "text", "--probabilities", "--out", output_path)[0] == 0
    first_row, second_row = read_rows(output_path)
    assert first_row == {
        "id": "007",
        "text": "  =row 1",
        "colour": "blue",
        "colour.probability": "0.75",
        "colour.p_red": "0.25",
        "colour.p_blue": "0.75",
        "q": "false",
        "q.probability": "0.75",
        "q.p_yes": "0.25",
        "error": "",
    }
    assert second_row["id"] == "12345678901234567890"
    item = levsgl.read_tasks(output_path, questions=QUESTIONS)[0]
    assert (item.state, item.model_labelled_names) == (
        {"id": "007", "text": "  =row 1"},
        {*QUESTIONS},
    )


def test_parquet_output_keeps_the_types_of_parquet_input(run, tmp_path):
    table = pa.table(
        {
            "text": ["row"],
            "time": pa.array([1_700_000_000_123_456_789], pa.timestamp("ns", "Europe/Paris")),
            "price": [decimal.Decimal("1.10")],
            "image": [{"bytes": b"\xff"}],
        }
    )
    pq.write_table(table, tmp_path / "in.parquet")
    for name in ("out.parquet", "out.csv"):
        assert not run("batch", "--column", "text", "--out", tmp_path / name, source="in.parquet")[
            0
        ]
    assert pq.read_table(tmp_path / "out.parquet").select(table.column_names) == table
    assert read_rows(tmp_path / "out.csv")[0]["price"] == "1.10"


def test_model_sees_the_named_columns_or_all_but_the_labels(run, tmp_path):
    (tmp_path / "in.csv").write_text("title,body,Colour,q.probability\nrow,long,secret,0.123\n")
    [prompt] = run("batch", "--out", tmp_path / "a.csv")[2]
    assert "title: row\nbody: long" in prompt and "secret" not in prompt and "0.123" not in prompt
    [prompt] = run("batch", "--column", "body", "--column", "title", "--out", tmp_path / "b.csv")[2]
    assert "body: long\ntitle: row" in prompt


@pytest.mark.parametrize(
    ("content", "flags", "texts"),
    [
        ("Customer message\nHello, row\nFine, row\n", (), ["Hello, row", "Fine, row"]),
        ("text\nrow\ntext\n", (), ["row", "text"]),
        ("first row,a\nsecond row,b\n", ("--no-header",), ["first row", "second row"]),
    ],
)
def test_no_row_is_taken_for_a_header(run, tmp_path, content, flags, texts):
    (tmp_path / "in.csv").write_text(content)
    _, output, _ = run("batch", "--out", tmp_path / "out.csv", *flags)
    assert [next(iter(row.values())) for row in read_rows(tmp_path / "out.csv")] == texts
    assert ("If it is data, pass --no-header" in output) == (not flags)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_retry_answers_only_the_corrected_rows_even_if_it_is_interrupted(
    run, decider, tmp_path, suffix, monkeypatch
):
    content = "n,text\n1,row a\n2,row, b\n3,row c\n4,\n"
    (tmp_path / "in.csv").write_text(content)
    arguments = ("batch", "--column", "text", "--out", tmp_path / f"out{suffix}")
    assert "needs an earlier run" in run(*arguments, "--retry-failed")[1]
    assert run(*arguments)[0] == 3
    (tmp_path / "in.csv").write_text(content.replace("row, b", '"row, b"').replace("4,", "4,row d"))
    assert "the input changed" in run(*arguments)[1]
    score = decider.engine.score

    def fail_on_rows(rows, scope):
        if "row" in decider.engine.decode(rows[0].prefix + rows[0].suffix):
            raise EngineError("unavailable")
        return score(rows, scope)

    with monkeypatch.context() as patch:
        patch.setattr(decider.engine, "score", fail_on_rows)
        earlier_threads = set(threading.enumerate())
        assert run(*arguments, "--retry-failed")[0] == 1
        # A failed run does not wait for its other rows, whose prompts the next run would count.
        for thread in set(threading.enumerate()) - earlier_threads:
            if thread.name.startswith("levsgl-map"):
                thread.join(30)
    status, _, prompts = run(*arguments, "--retry-failed")
    assert (status, len(prompts)) == (0, 2)
    run("batch", "--column", "text", "--out", tmp_path / f"expected{suffix}")
    assert read_rows(tmp_path / f"out{suffix}") == read_rows(tmp_path / f"expected{suffix}")
    assert not list(tmp_path.glob(".*.previous"))


def test_finished_workbook_is_kept_and_an_edited_one_is_not_replaced(run, tmp_path):
    (tmp_path / "in.csv").write_text("text\nrow\n")
    run("batch", "--out", path := tmp_path / "out.xlsx")
    assert run("batch", "--out", path)[::2] == (0, [])
    path.write_bytes(b"edited")
    assert "it has been edited" in run("batch", "--out", path)[1]
    assert path.read_bytes() == b"edited"
    path.unlink()
    assert run("batch", "--out", path)[0] == 0 and len(read_rows(path)) == 1


def test_batch_reuses_the_rows_that_calibrate_computed(run, tmp_path):
    labelled_rows = "".join(f"row {i},{['red', 'blue'][i % 2]},yes\n" for i in range(12))
    (tmp_path / "in.csv").write_text(f"text,colour,q\n{labelled_rows}new row,,\n")
    profile_path, run_path = tmp_path / "profile.json", tmp_path / "run.jsonl"
    run("calibrate", "--save", run_path, "--out", profile_path)
    arguments = ("batch", "--calibration", profile_path, "--out")
    assert len(run(*arguments, tmp_path / "a.csv", "--reuse", run_path)[2]) == 1
    assert len(run(*arguments, tmp_path / "b.csv")[2]) == 13
    assert read_rows(tmp_path / "a.csv") == read_rows(tmp_path / "b.csv")


@pytest.mark.parametrize("create_frame", [pandas.DataFrame, polars.DataFrame, pa.table])
def test_label_rows_returns_its_kind_of_frame_with_nulls_for_empty_rows(decider, create_frame):
    frame = create_frame({"text": ["a", None, " "], "day": [dt.date(2024, 1, 2), None, None]})
    result = levsgl.label_rows(decider, frame, QUESTIONS, column="text")
    assert type(result) is type(frame)
    rows = nw.from_native(result).to_arrow().to_pylist()
    assert (rows[0]["colour"], rows[0]["q"], rows[0]["q.p_yes"]) == ("blue", False, 0.25)
    assert [(row["q"], row["error"]) for row in rows[1:]] == [(None, "'text' is empty")] * 2
    [item] = levsgl.read_tasks(result, questions=QUESTIONS)
    assert item.state == {"text": "a", "day": "2024-01-02"}


def test_label_rows_keeps_a_pandas_index_and_takes_lists(decider):
    frame = pandas.DataFrame({0: ["a", "b"], "colour": ["red", None]}, index=["x", "x"])
    result = levsgl.label_rows(decider, frame, QUESTIONS)
    assert result[[0, "colour"]].equals(frame) and list(frame) == [0, "colour"]
    assert list(result["colour.levsgl"]) == ["blue", "blue"]
    rows = levsgl.label_rows(decider, [{"text": "a"}, "b"], NOUL)
    assert [row["q"] for row in rows] == [False, False]
    assert len(levsgl.read_tasks([{"text": "a", "q": True}], questions=NOUL, column="text")) == 1
    with pytest.raises(levsgl.DataError, match="has no field 'txt'"):
        levsgl.label_rows(decider, frame, NOUL, column="txt")
    with pytest.raises(levsgl.DataError, match="collect"):
        levsgl.label_rows(decider, polars.LazyFrame({"a": [1]}), NOUL)
