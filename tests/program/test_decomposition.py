"""Long Choices in rounds, and Scores level by level."""

import random

import pytest
import sglang as sgl

import levsgl
from levsgl.prompt.format import load_format
from tests.support.data import NOUL, STATE, write_json_lines
from tests.support.scripted import build_scripted_decider


def build_choice(option_count):
    return {"type": "choice", "criteria": {f"item {i}": None for i in range(option_count)}}


def build_weighted_decider(chat_template, weights):
    return build_scripted_decider(chat_template, lambda _, option: weights.get(option, 1))


@pytest.mark.parametrize(("option_count", "wave_count"), [(20, 1), (21, 2), (150, 2), (255, 3)])
@pytest.mark.parametrize("orders", [1, 2])
def test_rounds_recover_every_probability_of_a_consistent_model(
    chat_template, option_count, wave_count, orders
):
    question, generator = build_choice(option_count), random.Random(option_count)
    weights = {name: generator.lognormvariate(0, 2) for name in question["criteria"]}
    decider = build_weighted_decider(chat_template, weights)
    result = decider.system_one(
        STATE, {"first": question, "second": question} | NOUL, orders=orders
    )
    expected = {name: weight / sum(weights.values()) for name, weight in weights.items()}
    assert list(result.answers["second"].probabilities) == list(expected)
    assert result.answers["second"].probabilities == pytest.approx(expected)
    assert len(decider.engine.batches) == wave_count
    assert max(len(branch.codes) for branch in result.trace.branches) <= 20


def test_final_round_decides_among_the_finalists(chat_template):
    decider = build_scripted_decider(chat_template)
    weights_by_wave = [{"item 0": 100, "item 1": 3, "item 2": 2}, {"item 2": 50}]
    decider.engine.get_weight = lambda _, option: weights_by_wave[
        len(decider.engine.batches) - 1
    ].get(option, 1)
    assert decider.system_one(STATE, {"q": build_choice(30)}).answers["q"].choice == "item 2"


@pytest.mark.parametrize("is_stock_interpreter", [False, True])
def test_ask_runs_a_long_choice_in_rounds(chat_template, is_stock_interpreter):
    @sgl.function
    def ask_twice(s):
        levsgl.read(s, STATE)
        levsgl.ask(s, "q", build_choice(60))
        outcomes = [s["q"], levsgl.answer(s, "q").choice]
        s += sgl.user("Thanks.") + sgl.assistant("Welcome.")
        levsgl.ask(s, "q", build_choice(3))
        return [*outcomes, levsgl.answer(s, "q").choice]

    decider = build_weighted_decider(chat_template, {"item 41": 9, "item 2": 3})
    if is_stock_interpreter:
        outcomes = ask_twice.run(backend=decider.backend()).ret_value
    else:
        outcomes = decider.run(ask_twice).value
    assert outcomes[1:] == ["item 41", "item 2"]
    [last_row] = decider.engine.batches[-1]
    last_prompt = decider.engine.decode(last_row.prefix + last_row.suffix)
    assert f"{outcomes[0].strip()}. item 41" in last_prompt
    assert f"Answer:{outcomes[0]}<|im_end|>\n<|im_start|>user\nThanks." in last_prompt


def test_fit_on_a_long_choice_applies_in_any_option_order(chat_template, tmp_path):
    question = build_choice(24)
    rows = [
        {"state": f"text {i}", "questions": {"q": question}, "labels": {"q": f"item {i % 2}"}}
        for i in range(30)
    ]
    decider = build_weighted_decider(chat_template, {"item 5": 4})
    items = levsgl.read_tasks(write_json_lines(tmp_path / "task.jsonl", rows))
    decider = decider.with_profile(levsgl.calibrate(decider, items).profile)
    reordered = question | {"criteria": dict.fromkeys(reversed(question["criteria"]))}
    answers = decider.system_one(STATE, {"q": question, "reordered": reordered}).answers
    assert answers["reordered"].x_calibration == "labels"
    assert answers["reordered"].probabilities == pytest.approx(answers["q"].probabilities)


def test_flat_formats_keep_one_list(chat_template):
    for prompt_format in (load_format("default").flatten(), "default-0.1", "knowline"):
        decider = build_scripted_decider(chat_template, prompt_format=prompt_format)
        assert len(decider.system_one(STATE, {"q": build_choice(60)}).trace.branches) == 1
