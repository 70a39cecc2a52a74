"""From unlabelled rows to a certified profile, and a comparison with another server."""

import json
import os

import pandas
import pytest

import levsgl
from levsgl.data.reader import RecordReader
from levsgl.data.writer import write_table
from levsgl_server.app import create_app
from levsgl_server.decision_log import DecisionLog
from levsgl_server.settings import ServerSettings
from tests.support.data import COLOUR_QUESTION, NOUL, write_json_lines
from tests.support.http import build_request_body
from tests.support.mock_endpoint import build_response, serve_endpoint
from tests.support.profiles import get_fits, run_command
from tests.support.routing import build_colour_decider, generate_colour_table
from tests.support.servers import post_request, serve_app

QUESTIONS = {"colour": COLOUR_QUESTION}
ROWS = generate_colour_table(600)
LABELS = {row["text"]: row["colour"] for row in ROWS}


@pytest.fixture
def run(chat_template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "q.json").write_text(json.dumps(QUESTIONS))
    write_table("export.csv", ["text"], lambda: zip(LABELS))
    decider = build_colour_decider(chat_template)
    return lambda command: run_command(decider, *command.split())


def fill_labels(path, get_label=lambda row: LABELS[row["text"]]):
    rows = [record.fields | {"colour": get_label(record.fields)} for record in RecordReader(path)]
    write_table(path, list(rows[0]), lambda: [list(row.values()) for row in rows])
    return rows


def test_two_rounds_add_up_and_only_random_rows_back_the_guarantee(run):
    common = "--questions q.json --column text"
    assert "(50 random, 50 diverse)" in run(f"review export.csv {common} --out 1.csv")[1].replace(
        "50 diverse, 50 random", "50 random, 50 diverse"
    )
    assert "may hold labels" in run(f"review export.csv {common} --out 1.csv")[1]
    first_rows = fill_labels("1.csv")
    run(f"calibrate 1.csv {common} --out p.json --certify")
    run(f"review export.csv {common} --out 2.xlsx --labelled 1.csv --calibration p.json")
    second_rows = fill_labels("2.xlsx")
    uncertain_texts = {row["text"] for row in second_rows if row["review.sample"] == "uncertain"}
    assert len(uncertain_texts) == 50 and all("unclear" in text for text in uncertain_texts)
    assert uncertain_texts.isdisjoint(row["text"] for row in first_rows)
    assert run(f"calibrate 1.csv 2.xlsx {common} --out p.json --certify")[0] == 0
    [fit] = get_fits(levsgl.Profile.load("p.json")).values()
    texts = {row["text"] for row in first_rows + second_rows}
    assert (fit.evidence.label_count, fit.label_count) == (100, len(texts) - 100)
    assert fit.evidence.find_threshold(0.1) > 0.6
    status, output = run("profile p.json")
    assert status == 0 and "colour (100 held-out labels)" in output and "choice" in output


def test_random_sample_with_skipped_rows_backs_no_guarantee(run):
    run("review export.csv --questions q.json --out 1.csv")
    fill_labels("1.csv", lambda row: "" if "unclear" in row["text"] else LABELS[row["text"]])
    items = levsgl.read_tasks("1.csv", questions=QUESTIONS)
    assert list(items[0].state) == ["text"]
    status, output = run("calibrate 1.csv --questions q.json --out p.json --certify")
    assert status == 1 and "random rows have no label" in output and "complete random" in output


def test_review_selects_diverse_states_by_their_hidden_states(tiny_decider, tmp_path):
    texts = [f"{i} late late late" for i in range(32)]
    texts += [f"a wholly different message, 决定! {i}" for i in range(8)]
    write_table(tmp_path / "in.csv", ["text"], lambda: zip(texts))
    (tmp_path / "q.json").write_text(json.dumps(QUESTIONS))
    arguments = ["--questions", tmp_path / "q.json", "--count", 6, "--random", 0]
    run_command(
        tiny_decider, "review", tmp_path / "in.csv", *arguments, "--out", tmp_path / "o.csv"
    )
    selected_texts = {record.fields["text"] for record in RecordReader(tmp_path / "o.csv")}
    assert len(selected_texts) == 6 and 0 < len(selected_texts & set(texts[32:])) < 3


def test_review_and_compare_read_the_decision_log(run, chat_template, tmp_path):
    states = ["red", "<b>blue</b>", {"body": ["red", None]}]
    settings = ServerSettings(log_path=tmp_path / "log.jsonl")
    with serve_app(create_app(build_colour_decider(chat_template), settings)) as url:
        for state in states:
            post_request(url, build_request_body(state, QUESTIONS))
        post_request(url, build_request_body("other traffic", NOUL))
    run("review log.jsonl --questions q.json --out next.csv")
    fill_labels("next.csv", lambda _: "red")
    items = levsgl.read_tasks("next.csv", questions=QUESTIONS, column="text")
    assert sorted((item.state for item in items), key=str) == sorted(states, key=str)
    assert json.loads(run("compare log.jsonl --json")[1])["overall"]["agreement"] == 1
    with serve_endpoint(build_response) as url:
        outputs = "--report page.html --differences d.csv --json"
        summary = json.loads(run(f"compare log.jsonl --against-endpoint {url} {outputs}")[1])
    colour = summary["questions"]["colour"]
    assert colour["interval"][0] < colour["agreement"] == 2 / 3 < colour["interval"][1]
    assert summary["latency_ms"].keys() == {"levsgl", "other"}
    assert "&lt;b&gt;blue" in (tmp_path / "page.html").read_text()
    rows = [
        record.fields for record in RecordReader("d.csv") if record.fields["question"] == "colour"
    ]
    assert [(row["answer"], row["other answer"]) for row in rows] == [("blue", "red")]


def test_compare_counts_recorded_failures_and_needs_a_second_side(run, tmp_path):
    request = build_request_body("red", QUESTIONS)
    write_json_lines(tmp_path / "a.jsonl", [request])
    assert "--against-endpoint" in run("compare a.jsonl")[1]
    responses = [build_response(request)[2], {"detail": "overloaded"}]
    write_json_lines(tmp_path / "b.jsonl", ({"request": request, "response": x} for x in responses))
    assert "1 requests were compared, and 1 could not be" in run("compare b.jsonl")[1]


def test_random_sample_with_deleted_rows_backs_no_guarantee(run):
    run("review export.csv --questions q.json --out 1.csv")
    rows = [row for row in fill_labels("1.csv") if "unclear" not in row["text"]]
    write_table("1.csv", list(rows[0]), lambda: [list(row.values()) for row in rows])
    status, output = run("calibrate 1.csv --questions q.json --out p.json --certify")
    assert status == 1 and "were deleted" in output


def test_states_survive_a_spreadsheet_and_keep_their_types(run):
    rows = [["@shop red", None], ["=red", 2]]
    write_table("in.parquet", ["text", "count"], lambda: rows)
    for flags, expected_states in (
        ("--column text --out 1.csv", ["@shop red", "=red"]),
        ("--out 2.csv", [{"text": text, "count": count} for text, count in rows]),
    ):
        run(f"review in.parquet --questions q.json --random 1 {flags}")
        path, column = flags.split()[-1], "text" if "--column" in flags else None
        table = pandas.read_csv(path, dtype=str).assign(colour="red")
        table.to_csv(path, index=False)  # Without the quoting and byte order mark of levsgl's.
        items = levsgl.read_tasks(path, questions=QUESTIONS, column=column)
        assert sorted((x.state for x in items), key=str) == sorted(expected_states, key=str)


def test_first_level_applies_to_the_labels_of_a_review():
    rows = [{"text": "a", "stars": 3, "review.sample": "random of 1"}]
    questions = {"stars": {"type": "score", "instructions": "?", "criteria": ["a", "b", "c"]}}
    [item] = levsgl.read_tasks(rows, questions=questions, column="text", first_level=1)
    assert item.targets["stars"] == [0, 0, 1]


def test_compare_continues_after_an_invalid_response(run, tmp_path):
    write_json_lines(
        tmp_path / "a.jsonl", (build_request_body(x, QUESTIONS) for x in ("red", "blue"))
    )
    with serve_endpoint(
        lambda body: build_response(body, probability=7 if body["state"] == "red" else 0.75)
    ) as url:
        output = run(f"compare a.jsonl --against-endpoint {url}")[1]
    assert "1 requests were compared, and 1 could not be" in output


def test_log_must_be_a_regular_file(tmp_path):
    os.mkfifo(tmp_path / "pipe", 0o640)
    with pytest.raises(levsgl.DataError, match="regular file"):
        DecisionLog(tmp_path / "pipe", 1000, lambda: None)
    assert (tmp_path / "pipe").stat().st_mode & 0o777 == 0o640


def test_earlier_file_may_count_levels_from_one(run, tmp_path):
    questions = {"stars": {"type": "score", "instructions": "?", "criteria": ["a", "b"]}}
    (tmp_path / "stars.json").write_text(json.dumps(questions))
    write_table("1.csv", ["text", "stars"], lambda: [[ROWS[0]["text"], 2]])
    command = "review export.csv --questions stars.json --column text --count 2 --labelled 1.csv"
    assert "--first-level 1" in run(f"{command} --out 2.csv")[1]
    assert run(f"{command} --out 2.csv --first-level 1")[0] == 0
