"""`scan_document`, `explain_answer`, and library programs inside one program."""

import itertools

import pytest
import sglang as sgl
from hypothesis import given, settings
from hypothesis import strategies as st

import levsgl
from levsgl.testing import FakeDecider
from levsgl_programs import explain_answer, guard, route, scan_document
from tests.support.data import COLOUR_QUESTION, NOUL, STATE, generate_prose

FINDER = FakeDecider({}, default=lambda text: 0.9 if "needle" in str(text) else 0.2)
CHECKS, TEAMS = {"rude": "Is it rude?"}, {"billing": None, "shipping": None}


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    st.lists(st.sampled_from(["a ", "b. ", "\n", "决", "c" * 70, "! "]), max_size=120),
    st.integers(1, 40),
)
def test_windows_cover_any_text_in_order(pieces, window_tokens):
    text = "".join(pieces)
    windows = FINDER.run(scan_document, text, NOUL, window_tokens=window_tokens).value["q"].windows
    assert (windows[0].start, windows[-1].end) == (0, len(text))
    assert all(a.start <= b.start <= a.end < b.end for a, b in itertools.pairwise(windows))


def test_any_and_all_point_to_their_evidence():
    text = "Plain words here. " * 200 + "A needle is here. " + "Plain words here. " * 200
    questions = {"some": NOUL["q"], "every": NOUL["q"]}
    findings = FINDER.run(scan_document, text, questions, {"every": "all"}, 64).value
    assert (findings["some"].answer, findings["some"].probability) == (True, 0.9)
    assert all("needle" in text[start:end] for start, end, _ in findings["some"].evidence)
    assert not findings["every"].answer
    assert len(findings["every"].evidence) == len(findings["every"].windows) - len(
        findings["some"].evidence
    )
    with pytest.raises(levsgl.RequestError, match="requires Nouls"):
        FINDER.run(scan_document, text, {"q": COLOUR_QUESTION})


def test_text_past_the_context_costs_tokens_in_proportion(tiny_decider):
    text = generate_prose(2 * tiny_decider.max_tokens)
    run = tiny_decider.run(scan_document, text, NOUL)
    assert (
        tiny_decider.count_tokens(text)
        < run.usage.x_computed_tokens
        < 1.5 * tiny_decider.count_tokens(text)
    )
    start, end, probability = run.value["q"].windows[3]
    expected = tiny_decider.system_one(text[start:end].strip(), NOUL).answers["q"].noul
    assert probability == pytest.approx(expected, abs=1e-3)


def test_explanation_ranks_the_deciding_sentence_first_and_escapes_it():
    text = "Hello there. The <b>needle</b> is here! Bye."
    explanation = FINDER.run(explain_answer, text, NOUL["q"]).value
    top = explanation[0]
    assert (text[top.start : top.end], top.effect) == (
        "The <b>needle</b> is here! ",
        pytest.approx(0.7),
    )
    assert (explanation.option, [span.effect for span in explanation[1:]]) == ("true", [0, 0])
    assert "&lt;b&gt;needle" in explanation._repr_html_()
    state = [{"role": "user", "content": "No. A needle."}]
    assert FINDER.run(explain_answer, state, NOUL["q"]).value[0].path == (0, "content")
    assert len(FINDER.run(explain_answer, "A b. " * 100, NOUL["q"], 10).value) == 10


def test_explanation_takes_one_wave_over_shared_prefixes(tiny_decider):
    sentences = [f"{generate_prose(30, index)}. " for index in range(8)]
    run = tiny_decider.run(explain_answer, "".join(sentences), COLOUR_QUESTION)
    prompt_token_count = sum(len(b.prefix) + len(b.suffix) for b in run.trace.branches)
    assert len(run.trace.waves) == 1 and run.usage.x_computed_tokens < 0.7 * prompt_token_count


@pytest.mark.parametrize("is_stock_interpreter", [False, True])
def test_library_programs_compose_with_their_own_answers(tiny_decider, is_stock_interpreter):
    @sgl.function
    def triage(s, message):
        verdict = guard.func(s, message, CHECKS)
        explanation = explain_answer.func(s, message, NOUL["q"])
        return verdict, explanation, route.func(s, message, TEAMS)

    if is_stock_interpreter:
        verdict, explanation, decision = triage.run(STATE, backend=tiny_decider.backend()).ret_value
    else:
        verdict, explanation, decision = tiny_decider.run(triage, STATE).value
    expected = tiny_decider.run(route, STATE, TEAMS).value.probabilities
    assert decision.probabilities == pytest.approx(expected, abs=1e-4)
    expected = tiny_decider.system_one(STATE, NOUL).probabilities["q"][explanation.option]
    assert explanation.probability == pytest.approx(expected, abs=1e-4)
    assert list(verdict.probabilities) == ["rude"]


def test_explanation_covers_text_without_spaces():
    assert (
        len(FINDER.run(explain_answer, {"id": "a1", "body": "你好。再见。"}, NOUL["q"]).value) == 2
    )


def test_scan_refuses_a_guarantee():
    with pytest.raises(levsgl.RequestError, match="guarantee"):
        FINDER.run(scan_document, "a", {"q": NOUL["q"] | {"x_max_error": 0.1}})


def test_max_spans_bounds_the_branches_across_messages():
    messages = [{"role": "user", "content": f"Message {index} here."} for index in range(30)]
    messages[9]["content"] = "A needle here."
    decider = FakeDecider({}, default=FINDER.default)
    explanation = decider.run(explain_answer, messages, NOUL["q"], 4).value
    assert len(decider.calls) == 1 + 4
    assert [span.path[0] for span in explanation if span.effect] == list(range(8, 16))
