"""Which labels count as a model's, in the output of `levsgl batch` and in edits of it."""

import json

import pytest

import levsgl
from tests.support.data import COLOUR_QUESTION, NOUL, REPOSITORY_ROOT, write_json_lines
from tests.support.scripted import build_scripted_decider
from tests.support.tables import format_csv
from tests.workflows.test_batch import read_csv_rows, run_batch

QUESTIONS = {"colour": COLOUR_QUESTION, **NOUL}
BOTH_NAMES = {"colour", "q"}


@pytest.fixture
def label_rows(chat_template, tmp_path):
    """A function that runs batch on four rows with `fields`, and returns the output path."""

    def label(output_name, input_path=None, **fields):
        input_path = input_path or write_json_lines(
            tmp_path / "in.jsonl", ({"text": f"row {i}", **fields} for i in range(4))
        )
        output_path = tmp_path / output_name
        run_batch(build_scripted_decider(chat_template), input_path, output_path, QUESTIONS)
        return output_path

    return label


def read_model_labelled_names(path):
    items = levsgl.read_tasks(path, questions=QUESTIONS, column="text")
    return [item.model_labelled_names for item in items]


def write_csv_rows(path, rows, delimiter=","):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [[row.get(column) for column in columns] for row in rows]
    path.write_text(format_csv([columns, *cells], delimiter, "\r\n"))
    return path


@pytest.mark.parametrize("output_name", ["out.csv", "out.jsonl"])
def test_batch_output_is_model_labelled(label_rows, output_name):
    assert read_model_labelled_names(label_rows(output_name)) == [BOTH_NAMES] * 4


def test_input_labels_stay_a_persons_through_two_runs(label_rows):
    first_path = label_rows("first.csv", Colour="blue")
    for path in (first_path, label_rows("second.csv", first_path)):
        assert read_model_labelled_names(path) == [{"q"}] * 4


def test_output_of_first_release_distinguishes_input_labels_from_answers(tmp_path):
    path = REPOSITORY_ROOT / "tests/release/fixtures/finished.csv"
    assert not any(read_model_labelled_names(path))
    rows = read_csv_rows(path)
    for row in rows:
        row["colour"] = row.pop("colour.levsgl")
    names = read_model_labelled_names(write_csv_rows(tmp_path / "answers.csv", rows))
    assert names == [{"colour"}] * 40


def test_csv_output_saved_by_spreadsheet_is_model_labelled(label_rows, tmp_path):
    rows = [
        {column.title(): row[column].replace(".", ",").upper() for column in reversed(row)}
        for row in read_csv_rows(label_rows("out.csv"))
    ]
    path = write_csv_rows(tmp_path / "saved.csv", rows, ";")
    assert read_model_labelled_names(path) == [BOTH_NAMES] * 4


def test_complete_csv_review_makes_labels_a_persons(label_rows, tmp_path):
    rows = [row | {"Colour.Reviewed": "Yes"} for row in read_csv_rows(label_rows("out.csv"))]
    rows[0]["colour"] = "blue"
    failed_row = {"text": "unanswered", "error": "line 6: too long"}
    path = write_csv_rows(tmp_path / "reviewed.csv", [*rows, failed_row])
    items = levsgl.read_tasks(path, questions=QUESTIONS)
    assert [item.model_labelled_names for item in items] == [{"q"}] * 4
    assert [item.targets["colour"] for item in items[:2]] == [[0, 1], [1, 0]]
    assert items[0].state == {"text": "row 0"}


@pytest.mark.parametrize("other_labels", ["red", ""], ids=["kept", "cleared"])
def test_partial_csv_review_stays_model_labelled(label_rows, tmp_path, capsys, other_labels):
    rows = [row | {"colour": other_labels} for row in read_csv_rows(label_rows("out.csv"))]
    rows[0] |= {"colour": "blue", "colour.probability": "", "colour.reviewed": "yes"}
    path = write_csv_rows(tmp_path / "reviewed.csv", rows)
    item = levsgl.read_tasks(path, questions={"colour": COLOUR_QUESTION}, column="text")[0]
    assert (item.targets, item.model_labelled_names) == ({"colour": [0, 1]}, {"colour"})
    assert "yes under 'colour.reviewed'; 3 of 4 do not" in capsys.readouterr().err


@pytest.mark.parametrize(("reviewed_count", "expected"), [(3, BOTH_NAMES), (4, {"q"})])
def test_json_lines_review_counts_only_if_complete(label_rows, reviewed_count, expected):
    path = label_rows("out.jsonl")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    for row in rows[:reviewed_count]:
        row["labels"]["colour"], row["colour.reviewed"] = "blue", True
    assert read_model_labelled_names(write_json_lines(path, rows)) == [expected] * 4


def test_unknown_review_mark_raises(label_rows, tmp_path):
    rows = [row | {"q.reviewed": "later"} for row in read_csv_rows(label_rows("out.csv"))]
    with pytest.raises(levsgl.DataError, match=r"line 2: 'q\.reviewed' must be yes, no or empty"):
        read_model_labelled_names(write_csv_rows(tmp_path / "reviewed.csv", rows))


def test_persons_labels_beside_logged_answers_are_not_model_labelled(tmp_path):
    rows = [
        {"state": "a", "labels": {"q": True}, "answers": {"q": {"type": "noul", "noul": 0.2}}},
        {"state": "b", "labels": {"q": {"true": 0.7, "false": 0.3}}},
    ]
    assert read_model_labelled_names(write_json_lines(tmp_path / "log.jsonl", rows)) == [set()] * 2
