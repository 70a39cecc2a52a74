"""Files as people and programs save them: the right items, or a message that names the cause."""

import gzip
import json

import pytest
import xlsxwriter

import levsgl
from tests.support.data import COLOUR_QUESTION, NOUL

QUESTIONS = {"colour": COLOUR_QUESTION}
STARS = {"stars": {"type": "score", "criteria": ["Bad", "Fair", "Good"]}}
ROWS = [{"text": "one", "colour": "red"}, {"text": "two", "colour": "blue"}]
JSON_LINES = "".join(f"{json.dumps(row)}\n" for row in ROWS)


@pytest.fixture
def read_file(tmp_path):
    def read(content, name="task.csv", questions=QUESTIONS, column="text", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return levsgl.read_tasks(path, questions=questions, column=column, **options)

    return read


def summarize(items):
    return [(item.state, *(t.index(1) for t in item.targets.values())) for item in items]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "\ufeffcolour,text\nred,one\nblue,two\n", {"encoding": "utf-8"}),
        ("a.csv", "text,colour,labels,error\none,red,bug,E1\ntwo,blue,x,\n", {}),
        ("a.csv", "text,tag,tag,colour\none,a,b,red\ntwo,,,blue\n", {}),
        ("a.csv", '"","text","colour"\n"1","one","red"\n"2",NA,NA\n"3","two","blue"\n', {}),
        ("a.csv", "text, colour\none, red\ntwo, blue\n", {}),
        ("a.csv", "text,colour\none,red\ntext,colour\ntwo,blue\n", {}),
        ("a.csv", "one,red\ntwo,blue\n", {"header": ["text", "colour"]}),
        ("a.csv", "text:colour\none:red\ntwo:blue\n", {"delimiter": ":"}),
        ("a.csv.gz", gzip.compress(b"text;colour\none;red\ntwo;blue\n"), {}),
        ("a.jsonl.gz", gzip.compress(JSON_LINES.encode()), {}),
        ("a.txt", JSON_LINES, {}),
        ("a.json", JSON_LINES, {}),
        ("a.json", json.dumps(ROWS), {}),
        ("a.json", json.dumps(ROWS, indent=2), {}),
        ("a.json", json.dumps(dict(enumerate(ROWS))), {}),
        ("a.json", '{"text":{"0":"one","1":"two"},"colour":{"0":"red","1":"blue"}}', {}),
    ],
)
def test_ordinary_file_gives_the_same_items(read_file, name, content, options):
    assert summarize(read_file(content, name, **options)) == [("one", 0), ("two", 1)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,colour,note\nHi, red,,\nb,red,\n", "line 2: 4 cells for 3 columns"),
        ("a.csv", "text,Colour,COLOUR\na,red,blue\n", "both 'Colour' and 'COLOUR'"),
        ("a.csv", "text,colour,colour\na,red,blue\n", "two columns named 'colour'"),
        ("a.csv", "text,color\na,red\n", "no column labels 'colour'; is 'color' misspelt"),
        ("a.csv", 'id,text,colour\n1,"a,red\n2,b,red\n3,15",blue\n', "line 2: .* --quoting none"),
        ("a.json", json.dumps({"data": ROWS}), "one JSON object"),
        ("a.json", '[\n{"text": "a"},\n', "not valid JSON"),
        ("a.jsonl", '{"text":"a","colour":"red","colour":"blue"}', "key 'colour' is repeated"),
        ("a.csv", b"PK\x03\x04abc", "if it is a .xlsx file"),
        ("a.xlsx", "text,colour\n", "as a workbook"),
        ("a.parquet", "text,colour\n", "as Parquet"),
        ("a.csv.gz", gzip.compress(b"text,colour\n" + b"a,red\n" * 99)[:-9], "cannot read"),
    ],
)
def test_ambiguous_or_corrupt_file_is_refused_with_its_cause(read_file, name, content, message):
    with pytest.raises(levsgl.DataError, match=message):
        read_file(content, name)


def test_quotes_are_text_in_a_file_that_was_written_without_quoting(read_file):
    texts = ['"Fast delivery" took a week', 'A 27" screen', '"Never again', "Fine"]
    content = "text\tcolour\n" + "".join(f"{text}\tred\n" for text in texts)
    assert [item.state for item in read_file(content, "a.tsv")] == texts
    content = 'id,text,colour\n1,"a,red\n2,b,red\n3,15",blue\n'
    assert len(read_file(content, quoting="none")) == 3
    assert len(read_file(content, quoting="standard")) == 1
    assert len(read_file('text,colour\n"Hi, Sam\nthanks",red\n')) == 1


def test_long_cell_does_not_decide_the_delimiter(read_file):
    cell = "a; b\n" * 400 + "end"
    assert read_file(f'text,colour\n"{cell}",red\n', column=None)[0].state == {"text": cell}


def test_missing_label_column_gets_a_notice(read_file, capsys):
    read_file("text,colour,urgnt\na,red,yes\n", questions=QUESTIONS | {"urgent": NOUL["q"]})
    assert "no column labels 'urgent'; is 'urgnt' misspelt?" in capsys.readouterr().err


def test_labels_in_other_spellings(read_file):
    items = read_file("text;q\na;WAHR\nb;FALSCH\nc;#N/A\nd;Vrai\n", questions=NOUL)
    assert summarize(items) == [("a", 0), ("b", 1), ("d", 0)]
    region = {"colour": {"type": "choice", "criteria": {"EU": None, "NA": None}}}
    assert summarize(read_file("text,colour\na,NA\n", questions=region)) == [("a", 1)]


def test_levels_without_a_zero_must_declare_their_start(read_file):
    with pytest.raises(levsgl.DataError, match="--first-level 0 or 1"):
        read_file("text,stars\na,1\nb,2\n", questions=STARS)
    with pytest.raises(levsgl.DataError, match="pass --first-level 1"):
        read_file("text,stars\na,1\nb,3\n", questions=STARS)
    for first_level, expected in ((0, [("a", 1), ("b", 2)]), (1, [("a", 0), ("b", 1)])):
        items = read_file("text,stars\na,1\nb,2\n", questions=STARS, first_level=first_level)
        assert summarize(items) == expected


def test_task_rows(read_file):
    row = {"state": "cut \ud83d", "questions": {"q": NOUL["q"] | {"label": False}}}
    assert summarize(read_file(json.dumps(row), "a.jsonl", None, None)) == [("cut \ufffd", 1)]
    row = {"text": "a", "questions": NOUL, "labels": {"q": True}}
    with pytest.raises(levsgl.DataError, match="'state' is missing"):
        read_file(json.dumps(row), "a.jsonl", None, None)


def test_repeated_question_id_is_refused(read_file, tmp_path):
    (tmp_path / "q.json").write_text('{"a": {"type": "noul"}, "a": {"type": "noul"}}')
    with pytest.raises(levsgl.DataError, match="the key 'a' is repeated"):
        read_file("text,a\nx,yes\n", questions=tmp_path / "q.json")


def test_workbook_with_a_title_and_several_sheets(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as workbook:
        workbook.add_worksheet("Notes").write(0, 0, "Read me")
        workbook.add_worksheet("Empty")
        sheet = workbook.add_worksheet("Data")
        sheet.write(1, 1, "March export")
        for index, row in enumerate([["Text", "Colour"], [7, "red"], [], ["two", "green"]]):
            sheet.write_row(3 + index, 1, row)
    with pytest.raises(levsgl.DataError, match="line 7: the label 'green'"):
        levsgl.read_tasks(path, questions=QUESTIONS, column="text")
    with pytest.raises(levsgl.DataError, match=r"several sheets \(Notes, Data\).*--sheet"):
        levsgl.read_tasks(path, questions=QUESTIONS)
    questions = {"colour": {"type": "choice", "criteria": {"red": None, "green": None}}}
    items = levsgl.read_tasks(path, questions=questions, sheet="Data")
    assert summarize(items) == [({"Text": 7}, 0), ({"Text": "two"}, 1)]
