"""Test inputs and generators."""

import json
import os
import random
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
SHARED_DIRECTORY = Path(os.environ.get("LEVSGL_SHARED", REPOSITORY_ROOT.parent / "shared"))
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TICKET = json.loads((REPOSITORY_ROOT / "examples/ticket.json").read_text())
STATE, QUESTIONS = TICKET["state"], TICKET["questions"]
NOUL = {"q": {"type": "noul", "instructions": "Is it urgent?"}}
COLOUR_QUESTION = {
    "type": "choice",
    "instructions": "Which colour?",
    "criteria": {"red": None, "blue": None},
}
SAMPLE_WORDS = [
    "order",
    "parcel",
    "late",
    "refund",
    "card",
    "login",
    "error",
    "thanks",
    "today",
    "help",
]


def get_shared_path(name):
    if not (SHARED_DIRECTORY / name).exists():
        pytest.skip(
            f"needs {name} from the external data sets; set LEVSGL_SHARED to their directory"
        )
    return SHARED_DIRECTORY / name


def read_shared_rows(name):
    return [json.loads(line) for line in get_shared_path(name).read_text().splitlines()]


def generate_prose(word_count, seed=0):
    """Return `word_count` random words, each about one token."""
    return " ".join(random.Random(seed).choices(SAMPLE_WORDS, k=word_count))


def build_nouls(count):
    return {f"q{i}": {"type": "noul", "instructions": f"Is item {i} late?"} for i in range(count)}


def generate_prose_nouls(count, word_count, seed=0):
    """Return `count` Nouls of `word_count` words that, unlike `build_nouls`, share no prefix."""
    return {
        str(i): {"type": "noul", "instructions": generate_prose(word_count, f"{seed} {i}")}
        for i in range(count)
    }


def generate_colour_rows(count, seed=0):
    """Yield `count` task rows whose label is the last word of the state."""
    generator = random.Random(seed)
    for i in range(count):
        colour = generator.choice(["red", "blue"])
        state = f"{seed} {i} {generate_prose(2, i)} {colour}"
        yield {
            "id": i,
            "state": state,
            "questions": {"colour": COLOUR_QUESTION},
            "labels": {"colour": colour},
        }


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def assert_close(expected, actual, tolerance=1e-3):
    for name, probabilities in expected.probabilities.items():
        assert actual.probabilities[name] == pytest.approx(probabilities, abs=tolerance), name
