"""Labelled tasks and a scripted decider, for tests of profile updates."""

import contextlib
import io
from unittest.mock import patch

from levsgl.calibration.profile import Profile
from levsgl.cli import options
from levsgl.cli.main import main
from tests.support.data import COLOUR_QUESTION, generate_colour_rows, write_json_lines
from tests.support.scripted import build_scripted_decider

QUESTIONS = {"colour": COLOUR_QUESTION, "shade": COLOUR_QUESTION | {"instructions": "Which shade?"}}


def build_biased_decider(chat_template):
    return build_scripted_decider(chat_template, lambda _, option: 9 if option == "red" else 1)


def write_task(path, name, row_count, question=None, seed=0):
    """Write `row_count` labels for the question `name`. Those of a smaller count are a subset."""
    questions = {name: question or QUESTIONS[name]}
    rows = [
        row | {"questions": questions, "labels": {name: row["labels"]["colour"]}}
        for row in generate_colour_rows(row_count, seed)
    ]
    return write_json_lines(path, rows)


def run_command(decider, *arguments):
    """Run the command line on `decider`, and return its exit status and output."""

    def open_decider(args, *_, **__):
        source = options.get_calibration_source(args)
        profile = Profile.load(source) if source else None
        return decider.with_profile(profile)

    output = io.StringIO()
    with (
        patch.object(options, "open_decider", open_decider),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        return main(list(map(str, arguments))), output.getvalue()


def get_fits(profile):
    """Return the per-question fits of `profile`, by number of option orders and name."""
    return {(c.orders, fit.name): fit for c in profile.calibrations for fit in c.questions.values()}
