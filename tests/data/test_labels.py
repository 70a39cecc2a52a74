import pytest

import levsgl
from levsgl.data.tasks import read_questions
from tests.support.data import COLOUR_QUESTION, NOUL, QUESTIONS
from tests.support.tables import format_csv

ROWS = [
    ["id", "text", "colour"],
    ["1", "Red, I think; café", "red"],
    ["2", 'A "blue"\none', "blue"],
    ["3", "plain", "red"],
]
CSV_VARIANTS = {
    "comma": format_csv(ROWS),
    "semicolon": format_csv(ROWS, ";"),
    "tab_crlf": format_csv(ROWS, "\t", "\r\n"),
    "pipe_bom": "\ufeff" + format_csv(ROWS, "|"),
    "excel_directive": "sep=;\n" + format_csv(ROWS, ";"),
    "title": "Support messages, March\n\n" + format_csv(ROWS),
    "padded_title": "Export,,\n,,\n" + format_csv(ROWS),
    "empty_rows": format_csv([ROWS[0], [], ROWS[1], ["", "", ""], *ROWS[2:], [], []]),
    "empty_columns": format_csv([[*row, "", ""] for row in ROWS]),
    "case_and_spaces": format_csv(
        [["id", " text ", "COLOUR"], *([*row[:2], f" {row[2].title()} "] for row in ROWS[1:])]
    ),
}


def read_states_and_targets(directory, content, column="text", questions=None, suffix=".csv"):
    path = directory / f"task{suffix}"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    items = levsgl.read_tasks(
        path, questions=questions or {"colour": COLOUR_QUESTION}, column=column
    )
    return [(item.state, item.targets) for item in items]


@pytest.mark.parametrize("column", ["text", None])
@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_read_tasks_returns_same_items_for_csv_variants(tmp_path, variant, column):
    expected = [
        (
            text if column else {"id": row_id, "text": text},
            {"colour": [1, 0] if colour == "red" else [0, 1]},
        )
        for row_id, text, colour in ROWS[1:]
    ]
    assert read_states_and_targets(tmp_path, CSV_VARIANTS[variant], column) == expected


def test_read_tasks_normalizes_noul_and_score_labels(tmp_path):
    content = "text,q,mood\na,YES,angry\nb,0,0.00E+00\nc,,\nd,TRUE,\n"
    questions = NOUL | {"mood": QUESTIONS["mood"]}
    assert read_states_and_targets(tmp_path, content, questions=questions) == [
        ("a", {"q": [1, 0], "mood": [0, 0, 1]}),
        ("b", {"q": [0, 1], "mood": [1, 0, 0]}),
        ("d", {"q": [1, 0]}),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "text,colour\na,red\n\nb,green\n",
            "line 4: the label 'green' is not an option of 'colour'",
        ),
        ("body,colour\na,red\n", "no column 'text'; its columns are: body, colour"),
        ("text,label\na,red\n", "no labels under 'colour'"),
        ("text,text,colour\na,b,red\n", "two columns named 'text'"),
        pytest.param(format_csv(ROWS).encode("utf-16"), "--encoding", id="utf-16"),
        ("\n\n", "empty"),
    ],
)
def test_read_tasks_with_invalid_file_reports_cause(tmp_path, content, message):
    with pytest.raises(levsgl.DataError, match=message):
        read_states_and_targets(tmp_path, content)


def test_read_tasks_without_column_preserves_all_other_fields(tmp_path):
    [(state, _)] = read_states_and_targets(tmp_path, "error,colour\nfull,red\n", None)
    assert state == {"error": "full"}
    line = '{"id": 123456789012345678901234, "labels": {"colour": "red"}}'
    [(state, _)] = read_states_and_targets(tmp_path, line, None, suffix=".jsonl")
    assert state == {"id": 123456789012345678901234}


def test_read_tasks_with_ambiguous_score_label_raises(tmp_path):
    questions = {"n": {"type": "score", "criteria": ["1", "2"]}}
    with pytest.raises(levsgl.DataError, match="both level 1 and the text of level 0"):
        read_states_and_targets(tmp_path, "text,n\na,1\n", questions=questions)


def test_questions_file_with_top_level_guarantee_is_rejected():
    questions = {"spam": {"type": "noul", "instructions": "Is this spam?"}}
    assert list(read_questions({"questions": questions})) == ["spam"]
    with pytest.raises(levsgl.RequestError, match="'x_max_error' has no effect at the top level"):
        read_questions({"questions": questions, "x_max_error": 0.05})
