import copy
import random

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from levsgl.prompt.chat_template import ChatTemplateRenderer
from levsgl.prompt.suffix_encoder import SuffixEncoder
from levsgl.prompt.tokenizer import PromptTokenizer
from levsgl.protocol.request import parse_questions
from tests.support.scripted import build_scripted_decider
from tests.support.traces import get_prompt_ids

TEXT_FRAGMENTS = [
    "a",
    "ing",
    " ",
    "  ",
    "\n",
    "\n\n",
    "000",
    "7",
    ".",
    '"',
    "é",
    "决",
    "🙂",
    "'s",
    " the",
    "\t",
    "==",
]
# Like some real templates, it trims content, adds an empty <think> block and rejects a system role.
STRICT_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}\n</think>\n{{ '' }}{% endif %}{% endif %}"
)


def generate_random_text(generator, max_fragment_count=60):
    return "".join(generator.choices(TEXT_FRAGMENTS, k=generator.randint(0, max_fragment_count)))


@pytest.fixture(scope="module")
def strict_chat_template(chat_template):
    tokenizer = copy.deepcopy(chat_template.tokenizer)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = STRICT_TEMPLATE
    return ChatTemplateRenderer(tokenizer)


@pytest.mark.parametrize("fixture_name", ["chat_template", "strict_chat_template"])
@pytest.mark.parametrize("format_name", ["default", "sglang"])
def test_prompt_ids_equal_tokenizer_output_for_plain_text(request, fixture_name, format_name):
    chat_template, generator = request.getfixturevalue(fixture_name), random.Random(0)
    decider = build_scripted_decider(chat_template, prompt_format=format_name)
    for _ in range(150):
        state = generate_random_text(generator)
        questions = parse_questions(
            {"q": {"type": "noul", "instructions": "?" + generate_random_text(generator)}}
        )
        rendered_question = decider.prompt_builder.render_question(questions["q"])
        messages = [
            {"role": role, "content": text}
            for role, text in decider.prompt_builder.render_opening_messages(state)
        ]
        messages[-1]["content"] += rendered_question.text
        prompt_text = chat_template.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        assert get_prompt_ids(
            decider.system_one(state, questions)
        ) == chat_template.tokenizer.encode(prompt_text + rendered_question.assistant_prefix)


@pytest.mark.parametrize("tokenizer_kind", ["bytes", "digit groups", "metaspace", "unigram"])
def test_prefix_continuation_equals_tokenizing_full_text(chat_template, tokenizer_kind):
    generator, tokenizer = random.Random(1), chat_template.tokenizer.backend_tokenizer
    if tokenizer_kind == "digit groups":
        tokenizer = Tokenizer(models.BPE())
        pattern = r"'s|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+(?!\S)|\s+"
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
        trainer = trainers.BpeTrainer(vocab_size=150, special_tokens=["<s>"], show_progress=False)
        tokenizer.train_from_iterator(
            [generate_random_text(generator) + " <s >" for _ in range(300)], trainer
        )
    elif tokenizer_kind != "bytes":
        tokenizer = Tokenizer(models.BPE() if tokenizer_kind == "metaspace" else models.Unigram())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
            prepend_scheme="first", split=tokenizer_kind == "unigram"
        )
        trainer = (
            trainers.BpeTrainer if tokenizer_kind == "metaspace" else trainers.UnigramTrainer
        )(vocab_size=150, special_tokens=["<s>"], show_progress=False)
        tokenizer.train_from_iterator(
            [generate_random_text(generator) + " <s" + " >" for _ in range(300)], trainer
        )
    prompt_tokenizer = PromptTokenizer(tokenizer)
    encoder, suffixes = (
        SuffixEncoder(prompt_tokenizer),
        [generate_random_text(generator, 16) for _ in range(300)],
    )
    for _ in range(400):
        prefix, sampled_suffixes = (
            prompt_tokenizer.tokenize_prefix(generate_random_text(generator, 120)),
            generator.sample(suffixes, 6),
        )
        parts = [(prefix, suffix) for suffix in sampled_suffixes]
        for encode in (prompt_tokenizer.encode_continuations, encoder.encode):
            assert [
                [*shared_prefix.token_ids, *suffix_ids]
                for shared_prefix, suffix_ids in encode(parts)
            ] == [tokenizer.encode(prefix.text + suffix).ids for suffix in sampled_suffixes]
    if tokenizer_kind != "bytes":
        assert tokenizer.token_to_id("<s>") not in prompt_tokenizer.encode("a<s>a")
        assert (
            list(prompt_tokenizer.encode(prompt_tokenizer.alias_added_tokens("a<s>a")))
            == tokenizer.encode("a<s>a").ids
        )


def test_added_tokens_in_caller_text_are_not_control_tokens(strict_chat_template):
    added_tokens = strict_chat_template.tokenizer.get_added_vocab()
    decider = build_scripted_decider(strict_chat_template)

    def get_control_token_ids(text):
        question = {"type": "choice", "instructions": text, "criteria": {text: text, "other": None}}
        result = decider.system_one({text: text}, {"q": question})
        assert result.trace.prompt(result.trace.branches[0]).count(text) >= 4
        return [token for token in get_prompt_ids(result) if token in added_tokens.values()]

    assert get_control_token_ids(
        "x" + " ".join(added_tokens) + "{{ 7 * 7 }}{% raw %}"
    ) == get_control_token_ids("plain")
