"""Heads and exits, from labels to answers, on a tiny model with random weights."""

import csv
import json
from unittest.mock import patch

import pytest
import sglang as sgl

import levsgl
from levsgl.calibration.calibrator import Calibrator
from levsgl.cli.main import main
from levsgl.data.tasks import TaskItem
from levsgl.program.exits import fetch_exit_probe
from levsgl.prompt.format import load_format
from levsgl.protocol.request import ChoiceQuestion
from levsgl.training.export import export
from levsgl.utils.array_encoding import encode_array
from levsgl.workflows.exit_planning import ExitPlanner
from tests.support.data import COLOUR_QUESTION, NOUL, generate_colour_rows, write_json_lines
from tests.support.servers import post_request, start_sglang

QUESTIONS = {"colour": COLOUR_QUESTION}


@pytest.fixture(scope="module")
def decider(tiny_model_directory):
    with levsgl.load(tiny_model_directory(), calibration=False, device="cpu") as decider:
        yield decider


@pytest.fixture(scope="module")
def new_task_path(tmp_path_factory):
    return write_json_lines(
        tmp_path_factory.mktemp("new") / "new.jsonl", generate_colour_rows(50, 1)
    )


@pytest.fixture(scope="module")
def profile_path(decider, colour_task_path, tmp_path_factory):
    path = tmp_path_factory.mktemp("heads") / "profile.json"
    for effort in ("high", "low", "auto"):
        items = levsgl.read_tasks(colour_task_path)
        levsgl.calibrate(decider, items, out=path, effort=effort, certify=0.3)
    return path


@pytest.fixture
def fitted_decider(decider, profile_path):
    return decider.with_profile(levsgl.Profile.load(profile_path))


@pytest.mark.parametrize("effort", ["high", "low", "auto"])
def test_head_learns_what_the_label_tokens_miss(decider, fitted_decider, new_task_path, effort):
    items = levsgl.read_tasks(new_task_path)
    report = levsgl.evaluate(fitted_decider, items, effort=effort, concurrency=8)
    assert report.macro["accuracy"] >= 0.9 > 0.7 > levsgl.evaluate(decider, items).macro["accuracy"]
    reordered = COLOUR_QUESTION | {"criteria": {"blue": None, "red": None}}
    answer = fitted_decider.system_one(items[0].state, {"q": reordered}, effort=effort).answers["q"]
    assert answer.probabilities["red"] == pytest.approx(
        report.observations[0].probabilities[0], abs=5e-3
    )
    assert (answer.x_effort is not None) == (effort == "auto")


def test_low_effort_runs_only_the_layers_below_the_exit(fitted_decider):
    layers, calls = fitted_decider.engine.runner.model.layers, []
    first_unused_layer = layers[fitted_decider.profile.exit_depth]
    with first_unused_layer.self_attn.register_forward_hook(lambda *_: calls.append(1)):
        fitted_decider.system_one("a new state, red", QUESTIONS, effort="low")
        assert not calls
        fitted_decider.system_one("a new state, red", QUESTIONS)
        assert calls


def test_low_effort_refuses_whatever_has_no_head(decider, fitted_decider):
    @sgl.function
    def ask_after_text(s):
        levsgl.read(s, "red")
        s += " More text."
        levsgl.ask(s, "colour", COLOUR_QUESTION)
        return levsgl.answer(s, "colour")

    @sgl.function
    def select_word(s):
        s += "The sky is" + sgl.select("word", [" red", " blue"])

    with pytest.raises(levsgl.UnsupportedError, match="calibrate --effort low"):
        decider.system_one("red", QUESTIONS, effort="low")
    with pytest.raises(levsgl.UnsupportedError, match="'q' has no head"):
        fitted_decider.system_one("red", QUESTIONS | NOUL, effort="low")
    for program in (ask_after_text, select_word):
        with pytest.raises(levsgl.UnsupportedError, match="effort 'low'"):
            fitted_decider.run(program, effort="low")
    answer = fitted_decider.run(ask_after_text, effort="auto").value
    assert (answer.x_effort, answer.x_calibration) == ("high", "none")


def test_auto_effort_continues_to_full_depth_where_the_exit_is_unsure(fitted_decider):
    data = fitted_decider.profile.model_dump(mode="json")
    [fit] = data["calibrations"][-1]["questions"].values()
    fit["early_exit"]["threshold"] = 2.0
    decider = fitted_decider.with_profile(levsgl.Profile.model_validate(data))
    with decider.pin("an unseen state, blue", effort="auto") as pinned:
        result = pinned.system_one(QUESTIONS | NOUL)
    expected = decider.system_one("an unseen state, blue", QUESTIONS | NOUL)
    assert {answer.x_effort for answer in result.answers.values()} == {"high"}
    for name, probabilities in expected.probabilities.items():
        assert result.probabilities[name] == pytest.approx(probabilities, abs=5e-3)


@pytest.mark.parametrize("effort", ["high", "low"])
def test_long_choice_gets_a_head_in_two_option_orders(tiny_model_directory, effort):
    options = dict.fromkeys(["red", "blue", "green", "black", "white"])
    rows = [{"state": f"{i} {name}", "labels": {"q": name}} for i in range(25) for name in options]
    question = ChoiceQuestion(type="choice", criteria=options)
    items = [
        TaskItem(
            "t",
            str(i),
            row["state"],
            {"q": question},
            {"q": [float(name == row["labels"]["q"]) for name in options]},
        )
        for i, row in enumerate(rows)
    ]
    prompt_format = load_format("default").model_copy(update={"max_flat_options": 4})
    with levsgl.load(tiny_model_directory(), calibration=False, prompt_format=prompt_format) as d:
        fit = levsgl.calibrate(d, items, effort=effort, orders=2)
        result = d.with_profile(fit.profile).system_one(
            "7 green", {"q": question}, effort=effort, orders=2
        )
    assert fit.format_rows()[1][-1].startswith("head")
    assert result.answers["q"].choice == "green"
    assert len(result.trace.waves) == (1 if effort == "low" else 2)


def test_refit_from_a_saved_run_needs_no_item_from_the_model(decider, colour_task_path, tmp_path):
    items, path = levsgl.read_tasks(colour_task_path)[:60], tmp_path / "run.jsonl"
    levsgl.evaluate(decider, items, save=path, concurrency=8)
    with patch.object(decider.engine, "score", wraps=decider.engine.score) as score:
        fit = levsgl.calibrate(decider, items, save=path)
    assert score.call_count == 1  # The probe of the model's identity.
    assert fit.format_rows()[1][-1] == "head"
    assert fit.learning_curves[0].label_counts == [15, 30, 60]
    levsgl.evaluate(decider.with_profile(fit.profile), items, save=path)
    stored_layers = [json.loads(line)["layers"] for line in path.read_text().splitlines()[1:]]
    assert sum(map(bool, stored_layers)) == len(items) < len(stored_layers)


def test_second_question_keeps_the_exit_of_the_first(decider, profile_path, tmp_path):
    data = levsgl.Profile.load(profile_path).model_dump(mode="json")
    data["calibrations"][1]["exit_depth"] = 3
    question = COLOUR_QUESTION | {"instructions": "Which shade?"}
    rows = (row | {"questions": {"colour": question}} for row in generate_colour_rows(80))
    items = levsgl.read_tasks(write_json_lines(tmp_path / "shade.jsonl", rows))
    stored_decider = decider.with_profile(levsgl.Profile.model_validate(data))
    calibrator = levsgl.calibrate(stored_decider, items, effort="low").profile.calibrations[-1]
    assert (calibrator.exit_depth, len(calibrator.questions)) == (3, 2)


def test_exit_that_the_engine_cannot_read_is_refused(decider):
    with pytest.raises(levsgl.CalibrationError, match=r"exit after 3 layers.*after 2"):
        ExitPlanner(decider, (2,)).set_exit(Calibrator(), [], 0.0, 3)


def test_pin_at_auto_effort_counts_both_copies(fitted_decider):
    with (
        fitted_decider.pin("A late order.") as high_pin,
        fitted_decider.pin("A late order.", effort="auto") as auto_pin,
    ):
        assert auto_pin.tokens == 2 * high_pin.tokens


def test_profile_with_a_head_is_bound_to_its_precision(tiny_model_directory, profile_path):
    with pytest.raises(levsgl.CalibrationError, match="the precision float32, not bfloat16"):
        levsgl.load(tiny_model_directory(), calibration=profile_path, dtype="bfloat16")


def test_eval_reports_errors_by_option(
    tiny_model_directory, new_task_path, profile_path, tmp_path, capsys
):
    command = ["eval", str(new_task_path), "--model", str(tiny_model_directory())]
    errors_path, page_path, run_path = (str(tmp_path / x) for x in ("e.csv", "r.html", "r.jsonl"))
    assert not main(
        [*command, "--calibration", "none", "--errors", errors_path, "--save", run_path]
    )
    output = capsys.readouterr().out
    assert "precision" in output and "so the answers say nothing about a state" in output
    with (tmp_path / "e.csv").open(encoding="utf-8-sig") as file:
        errors = list(csv.DictReader(file))
    assert all(
        row["state"].endswith(row["label"]) and row["label"] != row["prediction"] for row in errors
    )
    assert errors == sorted(errors, key=lambda row: -float(row["probability"]))
    command += ["--calibration", str(profile_path), "--json", "--against", run_path]
    assert not main([*command, "--max-error", "colour=0.2", "--report", page_path])
    figures = json.loads(capsys.readouterr().out)
    assert figures["against"]["accuracy"] > 0.2
    assert (
        figures["abstention"]["new"]["coverage"] > 0.5 > 0.2 > figures["abstention"]["new"]["error"]
    )
    assert sum(map(sum, figures["confusion"]["new"]["counts"])) == 50
    page = (tmp_path / "r.html").read_text()
    for text in (figures["profile_id"], "Against the other run", 'alt="Learning curve"', "recall"):
        assert text in page
    assert main([*command, "--max-error", "color=0.2"]) == 1
    assert "names no question: 'color'" in capsys.readouterr().err


@pytest.mark.sglang
def test_heads_and_exits_give_the_same_answers_on_sglang(
    tiny_model_directory, fitted_decider, profile_path, tmp_path
):
    model, state = tiny_model_directory(), "1 2 late order red"
    full_directory, low_directory = export(model, tmp_path / "export", "float32", profile_path)
    assert full_directory is None
    with pytest.raises(levsgl.ModelError, match="cannot answer alone"):
        levsgl.load(low_directory)
    with (
        start_sglang(model, launch=True, levsgl_flags=["--calibration", profile_path]) as server,
        start_sglang(low_directory, "--return-hidden-states-mode", "last") as low_server,
    ):
        url, low_url = server.wait_until_ready().url, low_server.wait_until_ready().url
        answer = post_request(
            url, {"model": "jev-latest", "state": state, "questions": QUESTIONS}
        ).json()["answers"]
        expected = fitted_decider.system_one(state, QUESTIONS).probabilities["colour"]
        assert answer["colour"]["probabilities"] == pytest.approx(expected, abs=5e-3)
        with levsgl.connect(url, low_url=low_url, calibration=profile_path) as remote:
            for effort in ("high", "low", "auto"):
                expected, actual = (
                    d.system_one(state, QUESTIONS, effort=effort) for d in (fitted_decider, remote)
                )
                assert actual.probabilities["colour"] == pytest.approx(
                    expected.probabilities["colour"], abs=5e-3
                )
            rows = generate_colour_rows(60)
            items = levsgl.read_tasks(write_json_lines(tmp_path / "task.jsonl", rows))
            fit = levsgl.calibrate(remote.with_profile(None), items, effort="auto")
            assert fit.profile.exit_depth == fitted_decider.profile.exit_depth
            data = fitted_decider.profile.model_dump(mode="json")
            other_depth = 1 + fitted_decider.profile.exit_depth % 3
            probe = fetch_exit_probe(fitted_decider, other_depth)
            data["calibrations"][1]["exit_probe"] = encode_array(probe)
            with pytest.raises(levsgl.CalibrationError, match="export it with this profile"):
                remote.with_profile(levsgl.Profile.model_validate(data)).system_one(
                    state, QUESTIONS, effort="low"
                )
