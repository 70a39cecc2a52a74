import pytest

import levsgl
from levsgl.prompt.builder import PromptBuilder
from levsgl.prompt.format import load_format
from levsgl.training.examples import BatchSampler
from tests.support.data import (
    QUESTIONS,
    STATE,
    write_json_lines,
)


@pytest.fixture
def batches(chat_template, tmp_path):
    row = {
        "state": STATE,
        "questions": QUESTIONS,
        "labels": {"team": "shipping", "refund": True, "mood": {"0": 0.25, "2": 0.75}},
    }
    items = levsgl.read_tasks(write_json_lines(tmp_path / "task.jsonl", [row]))
    return BatchSampler(items, PromptBuilder(chat_template, load_format("default")), 8192, 3, 0)
