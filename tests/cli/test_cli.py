import io
import json
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from levsgl.cli.main import main
from tests.support.data import (
    COLOUR_QUESTION,
    NOUL,
    REPOSITORY_ROOT,
    TICKET,
    generate_colour_rows,
    generate_prose,
    write_json_lines,
)
from tests.support.servers import VENV_BIN_DIRECTORY, find_free_port, serve_app


@pytest.fixture
def cli(capsys, tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ticket.json").write_text(json.dumps(TICKET))

    def run_command(command, expected_status=0):
        capsys.readouterr()
        exit_status = main(
            shlex.split(command.replace("TINY", f"--model {tiny_model_directory()}"))
        )
        output = capsys.readouterr()
        assert exit_status == expected_status, output
        return output.out or output.err

    return run_command


def test_ask_prints_bars_and_trace_and_reads_stdin(cli, monkeypatch):
    output = cli("ask ticket.json TINY --trace")
    assert all(
        fragment in output
        for fragment in (
            "team: ",
            "█",
            "not calibrated",
            "Wave 1: 3 branches",
            "' Technical' technical: raw",
        )
    )
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(json.dumps(TICKET).encode())))
    assert list(json.loads(cli("ask - TINY --json"))["answers"]) == list(TICKET["questions"])


@pytest.mark.parametrize(
    ("body", "flags", "message"),
    [
        (TICKET | {"questions": {}}, "TINY", "at least 1 item"),
        (
            TICKET
            | {"questions": {"q": {"type": "choice", "criteria": dict.fromkeys(range(256))}}},
            "TINY",
            "256 options",
        ),
        (TICKET | {"state": generate_prose(9000)}, "TINY --calibration none", "at most 8,192"),
        ("{oops", "TINY", "not valid JSON"),
        (TICKET, "--model ./nowhere", "no directory"),
        (TICKET, "TINY --effort low --calibration none", "levsgl calibrate --effort low"),
        (TICKET, "TINY --tokenizer x", "does not apply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ask_with_invalid_input_prints_one_error_line(cli, tmp_path, body, flags, message):
    (tmp_path / "bad.json").write_text(body if isinstance(body, str) else json.dumps(body))
    last_line = cli(f"ask bad.json {flags}", expected_status=1).splitlines()[-1]
    assert last_line.startswith("levsgl: ") and message in last_line


def test_command_that_raises_os_error_prints_one_error_line(cli, monkeypatch):
    monkeypatch.setattr("levsgl.cli.ask.run", lambda args: Path(args.request).read_text())
    [line] = cli("ask missing.json", expected_status=1).splitlines()
    assert line.startswith("levsgl: ") and "missing.json" in line


def test_ask_with_unreachable_server_prints_one_error_line():
    command = [
        VENV_BIN_DIRECTORY / "levsgl",
        "ask",
        REPOSITORY_ROOT / "examples/ticket.json",
        "--sglang",
        f"http://127.0.0.1:{find_free_port()}",
    ]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    [line] = process.stderr.splitlines()
    assert process.returncode == 1 and "cannot reach SGLang" in line


def test_ask_with_non_sglang_server_reports_server_type(cli):
    from fastapi import FastAPI

    with serve_app(FastAPI()) as url:
        assert "is not an SGLang server" in cli(
            f"ask ticket.json --sglang {url}", expected_status=1
        )


def test_batch_eval_and_calibrate_on_csv_produce_consistent_outputs(cli, tmp_path):
    (tmp_path / "q.json").write_text(json.dumps({"colour": COLOUR_QUESTION}))
    rows = "".join(
        f"{row['state']};{row['labels']['colour']}\n" for row in generate_colour_rows(60)
    )
    (tmp_path / "rows.csv").write_text(f"Text;Colour\n{rows}")
    input_arguments = "rows.csv --questions q.json --column text TINY"
    assert "60 rows in out.csv" in cli(f"batch {input_arguments} --out out.csv")
    baseline_report = json.loads(cli(f"eval {input_arguments} --json --save run.jsonl"))
    output = cli(f"calibrate {input_arguments} --out profile.json --certify")
    assert "→" in output and "cannot certify" in output
    calibrated_report = json.loads(
        cli(f"eval {input_arguments} --json --calibration profile.json --against run.jsonl")
    )
    assert calibrated_report["against"]["log_loss"] == pytest.approx(
        calibrated_report["macro"]["log_loss"] - baseline_report["macro"]["log_loss"], abs=1e-3
    )
    cli(f"calibrate {input_arguments} --out profile.json --orders 2")
    assert len(json.loads((tmp_path / "profile.json").read_text())["calibrations"]) == 2
    assert "Reversing the options" in cli(f"eval {input_arguments} --probes --report page.html")
    assert (tmp_path / "page.html").read_text().count("data:image/png") == 3
    assert "is not valid JSON" in cli(
        f"calibrate {input_arguments} --out out.csv", expected_status=1
    )
    (tmp_path / "rows.csv").write_text("text,n\nfine,1\n,2\n")
    assert "1 failed" in cli(f"batch {input_arguments} --out partly.csv", expected_status=3)


def test_train_and_export_write_model_that_supports_low_effort(cli, colour_task_path, tmp_path):
    write_json_lines(tmp_path / "test.jsonl", generate_colour_rows(10, seed=3))
    assert "low effort, on the evaluation files" in cli(
        f"train {colour_task_path} TINY --out adapter --max-steps 2 --eval test.jsonl"
    )
    cli("export adapter --out merged")
    assert (
        json.loads(cli("ask ticket.json --model merged/full --effort low --json"))["model"]
        == "full"
    )


def test_bench_computes_state_once_and_reads_request_file(cli, tmp_path):
    single_question_timing, eight_question_timing = json.loads(
        cli("bench TINY --questions 8 --words 200 --requests 2 --json")
    )
    assert (
        eight_question_timing["computed_tokens"] < 2 * single_question_timing["computed_tokens"]
        and single_question_timing["computed_tokens"] > 200
    )
    write_json_lines(tmp_path / "requests.jsonl", [TICKET | {"questions": NOUL}])
    row = cli("bench requests.jsonl TINY").splitlines()[-1].split()
    assert row[:2] == ["requests.jsonl", "1"]


def test_doctor_with_random_weights_reports_failed_checks(cli, tiny_model_directory):
    output = cli("doctor TINY", expected_status=1)
    assert [line[:4].strip() for line in output.splitlines()[1:] if line[0] != " "] == [
        "ok",
        "ok",
        "FAIL",
        "ok",
        "FAIL",
    ]
    assert "ok    prefix sharing" in cli(
        f"doctor --model {tiny_model_directory('mistral-sliding')}", expected_status=1
    )


def test_serve_and_launch_with_invalid_setup_exit_before_starting(cli):
    assert "--api-key" in cli("serve --host 0.0.0.0", expected_status=1)
    assert "cuda extra" in cli("launch -- --model-path x", expected_status=1)


@pytest.mark.parametrize(
    ("minor_version", "expected"), [(13, "0.5.23 or later"), (15, "--python 3.13")]
)
def test_launch_without_engine_prints_install_instructions(
    cli, monkeypatch, minor_version, expected
):
    monkeypatch.setattr("levsgl.cli.launch.sys", SimpleNamespace(version_info=(3, minor_version)))
    [line] = cli("launch -- --model-path x", expected_status=1).splitlines()
    assert expected in line


def test_launch_passes_flags_unchanged_and_rejects_empty_key(cli, monkeypatch):
    commands = []
    monkeypatch.setattr("importlib.util.find_spec", lambda _: True)
    monkeypatch.setattr("os.execve", lambda _path, command, _: commands.append(command))
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setenv("LEVSGL_API_KEY", "key")
    cli("launch -- --model-path x")
    monkeypatch.setenv("LEVSGL_API_KEY", "key,")
    assert "empty" in cli("launch -- --model-path x", expected_status=1)
    assert [command[1:] for command in commands] == [
        ["-m", "sglang.launch_server", "--model-path", "x"]
    ]
