"""A scripted model that knows a state's colour, unless the state is unclear."""

import math
import random

import levsgl
from tests.support.data import COLOUR_QUESTION
from tests.support.scripted import build_scripted_decider


def build_colour_decider(chat_template):
    decider = build_scripted_decider(chat_template)

    def compute_logprobs(row):
        state = decider.engine.decode(row.prefix + row.suffix).split('"""')[1]
        red = 0.55 if "unclear" in state else 0.97 if "red" in state else 0.03
        return [math.log(red), *[math.log(1 - red)] * (len(row.label_token_ids) - 1)]

    decider.engine._compute_logprobs = compute_logprobs
    return decider


def generate_colour_table(row_count):
    """Return rows of which 40% are unclear, with a random label."""
    generator = random.Random(0)
    colours = generator.choices(["red", "blue"], k=row_count)
    return [
        {"text": f"{index} {'unclear' if index % 5 < 2 else colour}", "colour": colour}
        for index, colour in enumerate(colours)
    ]


def generate_colour_items(row_count):
    rows = generate_colour_table(row_count)
    return levsgl.read_tasks(rows, questions={"colour": COLOUR_QUESTION}, column="text")
