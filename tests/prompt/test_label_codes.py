import random
import re

import pytest

from levsgl.prompt.builder import PromptBuilder
from levsgl.prompt.format import load_format
from levsgl.protocol.request import parse_questions
from tests.support.data import STATE
from tests.support.scripted import build_scripted_decider
from tests.support.traces import get_prompt_ids


@pytest.mark.parametrize(
    "names",
    [
        ["billing", "technical"],
        ["card_lost", "card_stolen"],
        ["1", "2"],
        ["", " "],
        ["a", "A"],
        ["🙂", "é"],
        [f"option {i}" for i in range(255)],
    ],
)
def test_label_codes_are_distinct_single_tokens_at_answer_position(chat_template, names):
    decider = build_scripted_decider(chat_template, prompt_format=load_format("default").flatten())
    result = decider.system_one(STATE, {"q": {"type": "choice", "criteria": dict.fromkeys(names)}})
    [branch], [[row]] = result.trace.branches, decider.engine.batches
    assert len(set(row.label_token_ids)) == len(names)
    for code, token_id in zip(branch.codes, row.label_token_ids, strict=True):
        assert chat_template.tokenizer.encode(result.trace.prompt(branch) + code) == [
            *get_prompt_ids(result),
            token_id,
        ]


def test_names_with_common_prefix_are_assigned_least_frequent_word_in_any_order(chat_template):
    expected = {"card_arrival": "Arrival", "card_lost": "Lost", "card": "Card", "top up": "Top"}
    prompt_builder = build_scripted_decider(chat_template).prompt_builder
    for names in (list(expected), list(expected)[::-1]):
        [question] = parse_questions(
            {"q": {"type": "choice", "criteria": dict.fromkeys(names)}}
        ).values()
        assert prompt_builder.render_question(question).replies == [
            f" {expected[name]}" for name in names
        ]


def assign_codes(builder, names):
    question = parse_questions({"q": {"type": "choice", "criteria": dict.fromkeys(names)}})["q"]
    codes = [code.strip() for code in builder.render_question(question).codes]
    return codes, builder.has_revised_codes(question)


@pytest.mark.parametrize(
    ("names", "expected_codes", "is_revised"),
    [
        (["sales", "technical support"], ["Sales", "Technical"], False),
        (["yes", "no", "other"], ["Yes", "No", "Other"], False),
        (["sales", "none of these"], ["Sales", "None"], False),
        (["free shipping", "refund"], ["Free", "Ref"], False),
        (["card_lost", "card_stolen"], ["Lost", "St"], False),
        (["not important", "not sure", "escalate"], ["A", "B", "C"], True),
        (["isn't urgent", "spam"], ["A", "B"], True),
        (["sugar-free", "sweet"], ["A", "B"], True),
        (["a good day", "the order", "thanks"], ["Good", "Order", "Thanks"], True),
        (["strongly agree", "agree", "disagree", "strongly disagree"], ["A", "B", "C", "D"], True),
        (["not A", "a"], ["B", "C"], True),
    ],
)
def test_misleading_words_are_replaced(any_chat_template, names, expected_codes, is_revised):
    builder = PromptBuilder(any_chat_template, load_format("default"))
    assert assign_codes(builder, names) == (expected_codes, is_revised)


def test_codes_of_generated_names_are_of_one_kind_and_mean_one_option(any_chat_template):
    function_words = ["the", "a", "an", "of", "in", "on", "to", "is", "very", "my"]
    negations = ["not", "no", "never", "without", "non"]
    content_words = re.findall(
        r"\w+",
        "urgent spam invoice agree disagree strongly card cards payment refund theft antivirus "
        "onboarding total isolated harmless harm useless important Island B C 7 café",
    )
    builder, generator = PromptBuilder(any_chat_template, load_format("default")), random.Random(0)
    word_code_count = 0
    for _ in range(400):
        options = {}
        for _ in range(generator.randint(2, 5)):
            prefixes = generator.choices([[], function_words, negations], [12, 4, 1])[0]
            words = generator.sample(prefixes, min(1, len(prefixes)))
            words += generator.sample(content_words, generator.randint(1, 2))
            options[generator.choice(" _-").join(words)] = [word.lower() for word in words]
        codes, _ = assign_codes(builder, options)
        assert len(set(codes)) == len(options)
        is_lettered = all(re.fullmatch("[A-Z]", code) for code in codes)
        word_code_count += not is_lettered
        for (name, words), code in zip(options.items(), map(str.lower, codes), strict=True):
            other_options = {key: value for key, value in options.items() if key != name}
            assert code not in map(str.lower, other_options), options
            if is_lettered or code == name.lower():
                continue
            assert any(word.startswith(code) for word in words), options
            assert code not in function_words + negations, options
            assert set(negations).isdisjoint(words), options
            assert f"{code}less" not in words, options
            other_words = [word for value in other_options.values() for word in value]
            assert not any(word.startswith(code) for word in other_words), options
    assert word_code_count > 100
