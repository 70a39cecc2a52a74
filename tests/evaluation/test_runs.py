import pytest

import levsgl
from levsgl.evaluation.runs import RunSource, SavedAnswer, SavedRun, read_run
from levsgl.models.identity import ModelIdentity

SOURCE = RunSource(ModelIdentity(model="m", tokenizer_hash="t"), "high", 1)
ANSWER = SavedAnswer([-0.1, -2.4], [0.9, 0.1], 0.5)


@pytest.fixture
def run_path(tmp_path):
    SavedRun(tmp_path / "run.jsonl", SOURCE).add_answer("first", ANSWER)
    return tmp_path / "run.jsonl"


def test_run_truncated_at_any_byte_resumes_or_raises_data_error(run_path):
    data = run_path.read_bytes()
    for size in range(len(data)):
        run_path.write_bytes(data[:size])
        if 0 < size < data.index(b"\n"):
            with pytest.raises(levsgl.DataError, match="header is truncated"):
                SavedRun(run_path, SOURCE)
        else:
            SavedRun(run_path, SOURCE).add_answer("second", ANSWER)
            assert read_run(run_path) == (SOURCE, {"second": ANSWER})


@pytest.mark.parametrize(
    "line",
    [
        "7",
        '{"key": "k"}',
        '{"key": "k", "reading": {"logprobs": [0]}}',
        '{"key": "k", "reading": {"logprobs": [null], "probabilities": [1], "seconds": 0}}',
        '{"key": "k", "reading": {"logprobs": [0], "probabilities": [1, 0], "seconds": 0}}',
    ],
)
def test_read_run_with_a_corrupt_answer_names_its_line(run_path, line):
    run_path.write_text(f"{run_path.read_text()}\n{line}")
    with pytest.raises(levsgl.DataError, match="line 3: corrupt answer"):
        read_run(run_path)
