import csv
import json
import random
import resource
import signal
import subprocess
import time
from contextlib import contextmanager
from functools import partial

import psutil
import pytest

import levsgl
from levsgl.data.reader import RecordReader
from levsgl.protocol.request import parse_questions
from levsgl.workflows.batch import Batch
from levsgl_server.app import create_app
from tests.support.data import COLOUR_QUESTION, NOUL, QUESTIONS, generate_prose, write_json_lines
from tests.support.scripted import build_scripted_decider
from tests.support.servers import VENV_BIN_DIRECTORY, serve_app, wait_until


def run_batch(decider, input_path, output_path, questions=QUESTIONS, **options):
    return Batch(
        RecordReader(input_path, "text"), parse_questions(questions), output_path, "text", **options
    ).run(decider)


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def is_modified_after(path, timestamp):
    return path.exists() and path.stat().st_mtime > timestamp


@pytest.fixture
def input_path(tmp_path):
    return write_json_lines(
        tmp_path / "in.jsonl", ({"n": i, "text": generate_prose(5 + i, i)} for i in range(40))
    )


def test_batch_output_matches_single_requests_and_parses_as_task_file(
    tiny_decider, input_path, tmp_path
):
    run_batch(tiny_decider, input_path, tmp_path / "out.jsonl")
    run_batch(tiny_decider, input_path, tmp_path / "out.csv")
    items, rows = levsgl.read_tasks(tmp_path / "out.jsonl"), read_csv_rows(tmp_path / "out.csv")
    assert [row["n"] for row in rows] == [str(i) for i in range(40)]
    for item, row in zip(items, rows, strict=True):
        result = tiny_decider.partitioned("loop").system_one(row["text"], QUESTIONS)
        assert item.targets["team"] == pytest.approx(
            list(result.probabilities["team"].values()), abs=1e-3
        )
        assert (row["team"], float(row["mood.score"])) == (
            result.answers["team"].choice,
            pytest.approx(result.answers["mood"].score, abs=1e-3),
        )
    csv_items = levsgl.read_tasks(tmp_path / "out.csv", questions=QUESTIONS)
    assert list(csv_items[0].state) == ["n", "text"]


def test_batch_with_invalid_rows_records_errors_and_continues(tiny_decider, tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text(
        f'{{"text": "a"}}\n{{broken\n{{"text": ""}}\n'
        f'{{"text": "{generate_prose(9000)}"}}\n{{"text": "b"}}\n'
    )
    assert (
        run_batch(tiny_decider, tmp_path / "in.jsonl", tmp_path / "out.csv").failed_row_count == 3
    )
    errors = [row["error"][:6] for row in read_csv_rows(tmp_path / "out.csv")]
    assert errors == ["", "line 2", "line 3", "line 4", ""]
    assert "line 4: a prompt has" in capsys.readouterr().err


def test_batch_csv_output_escapes_formulas(chat_template, tmp_path):
    texts = ["=1+1", "+cmd", "-x", "@SUM(A1)", " =2", "-12.5", "a=b"]
    write_json_lines(
        tmp_path / "in.jsonl", ({"text": text, "=name": 1, "pick": "mine"} for text in texts)
    )
    run_batch(
        build_scripted_decider(chat_template),
        tmp_path / "in.jsonl",
        tmp_path / "out.csv",
        {"pick": COLOUR_QUESTION | {"criteria": {"=A1": None}}},
    )
    rows = read_csv_rows(tmp_path / "out.csv")
    assert [row["text"] for row in rows] == [f"'{text}" for text in texts[:5]] + texts[5:]
    assert (rows[0]["'=name"], rows[0]["pick"], rows[0]["pick.levsgl"]) == ("1", "mine", "'=A1")


def test_batch_rejects_overwrite_and_resume_with_changed_inputs(
    chat_template, tiny_decider, input_path, tmp_path
):
    decider, output_path = build_scripted_decider(chat_template), tmp_path / "out.csv"
    output_path.write_text("existing content")
    with pytest.raises(levsgl.DataError, match="exists"):
        run_batch(decider, input_path, output_path)
    run_batch(decider, input_path, output_path, overwrite=True)
    complete_output = output_path.read_bytes()
    assert run_batch(decider, input_path, output_path).resumed_row_count == 40
    with pytest.raises(levsgl.DataError, match="the questions changed"):
        run_batch(decider, input_path, output_path, NOUL)
    with pytest.raises(levsgl.DataError, match="the model changed"):
        run_batch(tiny_decider, input_path, output_path)
    assert output_path.read_bytes() == complete_output
    output_path.write_bytes(complete_output + b"my,own,row\n")
    with pytest.raises(levsgl.DataError, match="edited"):
        run_batch(decider, input_path, output_path)
    input_path.write_text(input_path.read_text() + '{"text": "more"}\n')
    with pytest.raises(levsgl.DataError, match="the input changed"):
        run_batch(decider, input_path, output_path)
    assert output_path.read_bytes().endswith(b"my,own,row\n")


@pytest.mark.parametrize("change", ["truncate", "rewrite", "replace", "append", "remove"])
def test_batch_with_input_changed_midway_fails_and_resumes_once_restored(
    chat_template, tmp_path, monkeypatch, change
):
    monkeypatch.setattr("levsgl.data.resume_journal._COMMIT_INTERVAL_SECONDS", 0)
    input_path, output_path = tmp_path / "in.csv", tmp_path / "out.csv"
    texts = [f"old {i} {'x' * 100}" for i in range(200)]
    content = "text\n" + "".join(f"{text}\n" for text in texts)
    input_path.write_text(content)
    (tmp_path / "new.csv").write_text(content.replace("old", "new"))
    change_input = {
        "truncate": lambda: input_path.write_text(content[:500]),
        "rewrite": lambda: input_path.write_text(content.replace("old", "new")),
        "replace": lambda: (tmp_path / "new.csv").replace(input_path),
        "append": lambda: input_path.write_text(f"{content}more\n"),
        "remove": input_path.unlink,
    }[change]
    decider = build_scripted_decider(chat_template)
    system_one = decider.system_one

    def change_input_at_row(state, *args, **kwargs):
        if state == texts[70]:
            change_input()
        return system_one(state, *args, **kwargs)

    monkeypatch.setattr(decider, "system_one", change_input_at_row)
    with pytest.raises(levsgl.DataError, match=r"in\.csv changed during the run"):
        run_batch(decider, input_path, output_path, NOUL)
    input_path.write_text(content)
    result = run_batch(build_scripted_decider(chat_template), input_path, output_path, NOUL)
    assert result.resumed_row_count > 0
    assert [row["text"] for row in read_csv_rows(output_path)] == texts


@contextmanager
def limit_file_size(max_byte_count):
    """Make writes fail partway, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("max_byte_count", [10, 1000, 20_000], ids=["record", "first", "later"])
@pytest.mark.parametrize("output_name", ["out.csv", "out.jsonl"])
def test_batch_after_failed_write_resumes_to_complete_output(
    chat_template, tmp_path, output_name, max_byte_count
):
    rows = ({"text": f"row {i}", "c" * 1500: "x" * 1000} for i in range(30))
    input_path, output_path = write_json_lines(tmp_path / "in.jsonl", rows), tmp_path / output_name
    decider, expected_path = build_scripted_decider(chat_template), tmp_path / f"all-{output_name}"
    run_batch(decider, input_path, expected_path, NOUL)
    with pytest.raises(levsgl.DataError, match="cannot write"), limit_file_size(max_byte_count):
        run_batch(decider, input_path, output_path, NOUL)
    assert run_batch(decider, input_path, output_path, NOUL).row_count == 30
    assert output_path.read_bytes() == expected_path.read_bytes()


def test_batch_killed_ten_times_matches_uninterrupted_run(tiny_decider, tmp_path):
    input_path = write_json_lines(
        tmp_path / "in.jsonl", ({"n": i, "text": generate_prose(8, i)} for i in range(2500))
    )
    (tmp_path / "q.json").write_text(json.dumps(NOUL))
    output_path, generator = tmp_path / "out.csv", random.Random(0)
    run_batch(tiny_decider, input_path, tmp_path / "uninterrupted.csv", NOUL)
    with serve_app(create_app(tiny_decider)) as url:
        command = [
            VENV_BIN_DIRECTORY / "levsgl",
            "batch",
            input_path,
            "--column",
            "text",
            "--questions",
            tmp_path / "q.json",
            "--out",
            output_path,
            "--endpoint",
            url,
        ]
        for _ in range(10):
            start_time = time.time()
            with subprocess.Popen([*command, "--concurrency", "1"]) as process:
                wait_until(partial(is_modified_after, output_path, start_time))
                time.sleep(generator.uniform(0, 0.9))
                process.kill()
            assert process.returncode == -signal.SIGKILL
        final_process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "of them earlier" in final_process.stderr
    for resumed_row, expected_row in zip(
        read_csv_rows(output_path), read_csv_rows(tmp_path / "uninterrupted.csv"), strict=True
    ):
        assert resumed_row["n"] == expected_row["n"]
        assert float(resumed_row["q.probability"]) == pytest.approx(
            float(expected_row["q.probability"]), abs=1e-3
        )


def test_map_with_questions_first_format_computes_options_once(tiny_model_directory):
    question = {
        "q": {"type": "choice", "criteria": {f"intent number {i}": None for i in range(77)}}
    }
    with levsgl.load(
        tiny_model_directory(), calibration=False, prompt_format="questions-first"
    ) as decider:
        usages = [
            result.usage
            for result in decider.map((generate_prose(10, i) for i in range(50)), question)
        ]
    assert sum(usage.x_computed_tokens for usage in usages) < usages[0].input_tokens + 50 * 25


@pytest.mark.slow
def test_batch_peak_memory_is_independent_of_row_count(tiny_model_directory, tmp_path):
    (tmp_path / "q.json").write_text(json.dumps(NOUL))
    peak_rss_mib = []
    for row_count in (10_000, 100_000):
        input_path = write_json_lines(
            tmp_path / f"{row_count}.jsonl",
            ({"text": generate_prose(8, i)} for i in range(row_count)),
        )
        command = [
            VENV_BIN_DIRECTORY / "levsgl",
            "batch",
            input_path,
            "--questions",
            tmp_path / "q.json",
            "--out",
            tmp_path / f"{row_count}.csv",
            "--model",
            tiny_model_directory(),
        ]
        # Sampled, because a child's `ru_maxrss` starts at its parent's value.
        process, max_rss_mib = psutil.Popen(command), 0
        while process.poll() is None:
            max_rss_mib = max(max_rss_mib, process.memory_info().rss >> 20)
            time.sleep(0.2)
        assert process.returncode == 0
        peak_rss_mib.append(max_rss_mib)
    assert peak_rss_mib[1] < 1.05 * peak_rss_mib[0]
