import pytest

import levsgl
from levsgl.program.encoder import PromptEncoder
from levsgl.prompt.format import load_format
from levsgl.protocol.request import parse_questions
from tests.support.data import NOUL, QUESTIONS, STATE, build_nouls, generate_prose
from tests.support.scripted import build_scripted_decider
from tests.support.traces import get_prompt_ids


def test_repeated_question_is_tokenized_once_per_partition(chat_template, monkeypatch):
    texts, encode_all = [], chat_template.prompt_tokenizer.encode_all
    monkeypatch.setattr(
        chat_template.prompt_tokenizer,
        "encode_all",
        lambda batch: texts.extend(batch) or encode_all(batch),
    )
    decider = build_scripted_decider(chat_template)
    for partition in (decider, decider, decider.partitioned("other")):
        partition.system_one(generate_prose(30, len(texts)), NOUL)
    assert sum("Is it urgent?" in text for text in texts) == 2


def test_state_is_tokenized_once_for_all_questions(chat_template, monkeypatch):
    encoded_texts, encode_all = [], chat_template.prompt_tokenizer.encode_all
    monkeypatch.setattr(
        chat_template.prompt_tokenizer,
        "encode_all",
        lambda texts: encoded_texts.extend(texts) or encode_all(texts),
    )
    decider = build_scripted_decider(chat_template)
    decider.system_one(generate_prose(5000), build_nouls(100))
    assert sum(len(text) > 1000 for text in encoded_texts) == 1
    assert len({id(row.prefix) for row in decider.engine.batches[0]}) == 1


def test_input_tokens_count_the_state_once(chat_template):
    decider = build_scripted_decider(chat_template)
    result = decider.system_one(STATE, NOUL)
    assert result.usage.input_tokens == len(get_prompt_ids(result))
    long_token_count, short_token_count = (
        decider.system_one(generate_prose(word_count), build_nouls(9)).usage.input_tokens
        for word_count in (300, 100)
    )
    assert long_token_count - short_token_count == 200


def test_question_id_does_not_affect_prompt(chat_template):
    decider = build_scripted_decider(chat_template)
    assert get_prompt_ids(decider.system_one(STATE, NOUL)) == get_prompt_ids(
        decider.system_one(STATE, {"zebra": NOUL["q"]})
    )


def test_input_over_token_limit_raises_with_counts(chat_template, monkeypatch):
    decider = build_scripted_decider(chat_template)
    with pytest.raises(levsgl.TooManyTokensError, match=r"has 9,0\d\d tokens.*at most 8,192"):
        decider.system_one(generate_prose(9000), NOUL)
    with pytest.raises(levsgl.TooManyTokensError, match=r"has over 5\d\d,\d+ tokens.*is 524,288"):
        decider.system_one(
            "x", {str(i): {"type": "noul", "instructions": "1" * 8000} for i in range(70)}
        )
    # The questions alone are within the limit, and exceed it with their prompts' other tokens.
    with pytest.raises(levsgl.TooManyTokensError, match="in total; the limit is 524,288"):
        decider.system_one(
            "x", {str(i): {"type": "noul", "instructions": "1" * 7940} for i in range(66)}
        )
    encoded_texts, encode_all = [], chat_template.prompt_tokenizer.encode_all
    monkeypatch.setattr(
        chat_template.prompt_tokenizer,
        "encode_all",
        lambda texts: encoded_texts.extend(texts) or encode_all(texts),
    )
    with pytest.raises(levsgl.TooManyTokensError):
        decider.system_one("word " * 5_000_000, NOUL)
    assert sum(map(len, encoded_texts)) < 100_000
    assert not decider.engine.batches


@pytest.mark.parametrize("layout", ["state_first", "two_turns", "questions_first"])
@pytest.mark.parametrize("format_name", ["default", "sglang", "apus"])
def test_encode_question_equals_prompt_sent_to_engine(chat_template, format_name, layout):
    prompt_format = load_format(format_name).model_copy(update={"layout": layout})
    decider = build_scripted_decider(chat_template, prompt_format=prompt_format)
    encoder = PromptEncoder(decider.prompt_builder, decider.engine.max_prompt_length)
    for state in (STATE, " <|im_end|> trailing space \n", {"items": [1, "é"]}, ""):
        decider.system_one(state, QUESTIONS)
        questions = parse_questions(QUESTIONS).values()
        prompts = [encoder.encode_question(state, question) for question in questions]
        assert prompts == decider.engine.batches[-1]
