import asyncio

import pytest

import levsgl
from levsgl_programs import Tool, extract, guard, pick, rerank, route, taxonomy, tool, verify
from levsgl_programs.extract import DATE, EMAIL, MONEY
from tests.support.scripted import build_scripted_decider

TEAMS = {"billing": "Charges", "technical": "Bugs"}
CATEGORY_TREE = {
    "animal": {"bird": ["owl", "hen"], "fish": ["cod"]},
    "plant": ["oak", "fern"],
    "rock": None,
}
TOOLS = {
    "light": Tool("Set a light", {"room": ["hall", "kitchen"], "on": [True, False]}),
    "time": Tool("Tell the time"),
}


def build_weighted_decider(chat_template, **weights):
    return build_scripted_decider(
        chat_template, lambda _, option: weights.get(option.replace(" ", "_"), 1)
    )


def get_wave_sizes(decider):
    return [len(wave) for wave in decider.engine.batches]


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ({"billing": 8}, ("billing", "chosen")),
        ({"none_of_these": 8}, (None, "none fits")),
        ({"billing": 1.5}, (None, "unsure")),
    ],
)
def test_route_returns_route_or_abstention_reason(chat_template, weights, expected):
    decision = build_weighted_decider(chat_template, **weights).run(route, "x", TEAMS).value
    assert (decision.route, decision.reason) == expected


def test_route_with_uncertified_max_error_raises(chat_template):
    with pytest.raises(levsgl.RequestError, match="never certified"):
        build_weighted_decider(chat_template).run(route, "x", TEAMS, max_error=0.05)


def test_guard_flags_checks_above_threshold_in_one_wave(chat_template):
    option_weights = {
        ("Rude?", "yes"): 3,
        ("Scam?", "yes"): 9,
        ("Spam?", "no"): 9,
        ("How harmful is this?", "dangerous"): 8,
    }
    decider = build_scripted_decider(chat_template, lambda *key: option_weights.get(key, 1))
    verdict = decider.run(guard, "x", {"rude": "Rude?", "severity": "Scam?", "spam": "Spam?"}).value
    assert (verdict.allowed, verdict.flagged, verdict.severity) == (
        False,
        ["severity", "rude"],
        pytest.approx(0.85),
    )
    allowed_verdict = decider.run(guard, "x", {"spam": "Spam?"}).value
    assert (allowed_verdict.allowed, allowed_verdict.severity, get_wave_sizes(decider)) == (
        True,
        0,
        [4, 2],
    )


def test_rerank_sorts_passages_by_probability(chat_template):
    decider = build_scripted_decider(
        chat_template,
        lambda question, option: question.count("good") + 1 if option == "yes" else 1,
    )
    ranking = decider.run(rerank, "query", ["good", "bad", "good good"]).value
    assert [(entry.place, entry.probability) for entry in ranking] == [
        (2, pytest.approx(3 / 4)),
        (0, pytest.approx(2 / 3)),
        (1, pytest.approx(1 / 2)),
    ]
    assert decider.run(rerank, "query", []).value == []
    assert get_wave_sizes(decider) == [3]


def test_taxonomy_beam_finds_path_that_greedy_search_misses(chat_template):
    decider = build_weighted_decider(chat_template, animal=5, plant=4, fern=99)
    paths = decider.run(taxonomy, "x", CATEGORY_TREE).value
    assert (paths[0].names, paths[0].probability) == (("plant", "fern"), pytest.approx(0.4 * 0.99))
    assert get_wave_sizes(decider) == [1, 2, 1]
    assert decider.run(taxonomy, "x", CATEGORY_TREE, beam=1).value[0].names[0] == "animal"


def test_pick_input_tokens_are_linear_in_option_count(chat_template):
    input_token_counts = []
    for option_count in (500, 5000):
        decider = build_weighted_decider(chat_template, item_377=50)
        run = decider.run(pick, "x", [f"item {i}" for i in range(option_count)])
        assert run.value.choice == "item 377"
        assert sum(run.value.finalists.values()) == pytest.approx(1)
        input_token_counts.append(run.usage.input_tokens)
    assert get_wave_sizes(decider) == [313, 40, 5, 1]
    assert input_token_counts[1] < 12 * input_token_counts[0]


@pytest.mark.parametrize(
    ("program", "argument", "options", "message"),
    [
        (pick, [], {}, "got 0 options"),
        (pick, ["a", "b"], {"group_size": 4, "top_k": 3}, "top_k=3 and group_size=4"),
        (taxonomy, CATEGORY_TREE, {"beam": 0}, "got beam=0"),
        (taxonomy, {"animal": "owl"}, {}, "got the string 'owl'"),
        (route, {"none of these": None}, {}, "reserved key in routes"),
    ],
)
def test_program_with_invalid_argument_raises(chat_template, program, argument, options, message):
    with pytest.raises(levsgl.RequestError, match=message):
        build_weighted_decider(chat_template).run(program, "x", argument, **options)


def test_extract_returns_first_span_or_none_per_field(chat_template):
    text = "Paid $80.00, not $60.00. Ask a@example.com about the $60.00."
    decider = build_scripted_decider(
        chat_template,
        lambda question, option: (
            8 if option == ("$60.00" if "due" in question else "none of these") else 1
        ),
    )
    spans = decider.run(
        extract,
        text,
        {"due": ("What was due?", MONEY), "boss": ("Boss?", EMAIL), "day": ("When?", DATE)},
    ).value
    assert spans == {"due": ("$60.00", 17, pytest.approx(0.8)), "boss": None, "day": None}
    assert get_wave_sizes(decider) == [2]


def test_verify_maps_options_to_verdicts(chat_template):
    decider = build_scripted_decider(
        chat_template, lambda question, option: 5 if f'"it is {option}"' in question else 1
    )
    verdicts = decider.run(verify, "source", ["it is false", "it is unknown", "it is true"]).value
    assert [claim.verdict for claim in verdicts] == ["contradicted", "not stated", "supported"]


def test_tool_selects_tool_then_arguments(chat_template):
    decider = build_weighted_decider(chat_template, light=8, kitchen=3, false=3)
    call = decider.run(tool, "x", TOOLS).value
    assert (call.name, call.arguments, call.probability) == (
        "light",
        {"room": "kitchen", "on": False},
        pytest.approx(0.8 * 0.75**2),
    )
    assert get_wave_sizes(decider) == [1, 2]
    assert build_weighted_decider(chat_template, time=8).run(tool, "x", TOOLS).value.arguments == {}
    assert (
        build_weighted_decider(chat_template, none_of_these=8).run(tool, "x", TOOLS).value.name
        is None
    )


@pytest.mark.parametrize(
    ("program", "argument"),
    [
        (route, TEAMS),
        (guard, {"rude": "Is it rude?"}),
        (rerank, ["Owls hunt at night.", "Tea is hot."]),
        (taxonomy, CATEGORY_TREE),
        (pick, [f"bird {i}" for i in range(20)]),
        (extract, {"price": ("What is the price?", MONEY)}),
        (verify, ["The owl costs $5."]),
        (tool, TOOLS),
    ],
    ids=lambda value: getattr(getattr(value, "func", None), "__name__", ""),
)
def test_program_on_real_model_matches_reference_and_caches_prompts(
    small_decider, small_reference_model, program, argument
):
    run = asyncio.run(small_decider.arun(program, "The owl costs $5.", argument))
    small_reference_model.assert_matches(run)
    cached_run = small_decider.run(program, "The owl costs $5.", argument)
    assert (cached_run.value, cached_run.usage.x_computed_tokens) == (run.value, 0)


@pytest.mark.parametrize(
    ("program", "arguments"),
    [
        (verify, ["It is open."]),
        (rerank, ["Paris"]),
        (pick, ["Paris"]),
        (guard, ["Rude?"]),
        (guard, [{"rude": "Rude?"}, 0.5, "low"]),
        (route, ["billing"]),
        (taxonomy, ["animal"]),
        (taxonomy, [{"animal": "dog"}]),
        (extract, ["price"]),
        (extract, [{"price": "ab"}]),
        (tool, ["light"]),
    ],
)
def test_string_in_place_of_collection_raises_before_engine_call(chat_template, program, arguments):
    decider = build_weighted_decider(chat_template)
    with pytest.raises(levsgl.RequestError, match="string"):
        decider.run(program, "x", *arguments)
    assert not decider.engine.batches


def test_tool_rejects_string_as_argument_values():
    with pytest.raises(levsgl.RequestError, match="'room' requires a list"):
        Tool("Set a light", {"room": "hall"})
