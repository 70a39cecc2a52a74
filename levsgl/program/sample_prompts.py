"""Ordinary requests, as token ids, on which a model is quantized and its error is measured."""

from typesafe_sdk import Choice, Noul, Score

from levsgl.engine.base import ScoringPrompt
from levsgl.program.encoder import PromptEncoder
from levsgl.prompt.builder import PromptBuilder
from levsgl.prompt.chat_template import ChatTemplateRenderer
from levsgl.prompt.format import PromptFormat, load_format
from levsgl.protocol.json_conversion import MAX_TOKENS
from levsgl.protocol.request import Content, parse_questions

type _Sample = tuple[Content, list[str], dict[str, list[str]], dict[str, list[str]]]
"""A state, its Nouls, and the options of its Choices and of its Scores."""

_SAMPLES: list[_Sample] = [
    (
        "Order 4417 arrived on 3 May with a cracked lid. I paid $59.90. Can you sort it out?",
        ["Is the customer angry?", "Is a refund requested?", "Is it spam?", "Is a date given?"],
        {"Which team should reply?": ["billing", "shipping", "sales"]},
        {"How urgent is it?": ["low", "medium", "high"]},
    ),
    (
        {"service": "checkout-api", "status": 503, "log": "TimeoutError: pool exhausted (20/20)"},
        ["Is data lost?", "Should someone be paged?", "Is it an error?", "Would a retry help?"],
        {"What is the likely cause?": ["database", "network", "user"]},
        {"How severe is it?": ["minor", "major", "critical"]},
    ),
    (
        "Der Film ist zu lang, but the two leads are wonderful and the last hour is gripping.",
        ["Is it a recommendation?", "Is it all in English?", "Is it ironic?", "Is it a review?"],
        {"What is praised?": ["acting", "music", "plot"]},
        {"How positive is it?": ["negative", "mixed", "positive"]},
    ),
    (
        "The central bank held rates at 4.25% on Thursday, although inflation slowed in March.",
        ["Did rates rise?", "Is it good news?", "Is a country named?", "Are prices falling?"],
        {"What is the topic?": ["business", "politics", "science"]},
        {"How technical is it?": ["plain", "somewhat", "very"]},
    ),
]


def build_sample_prompts(
    chat_template: ChatTemplateRenderer, checkpoint_format: PromptFormat
) -> list[ScoringPrompt]:
    """Return 24 prompts of all three question types, on four states.

    The quantized weights depend on them, so they do not follow the default format's changes.
    """
    if checkpoint_format == load_format("default"):
        checkpoint_format = load_format("default-0.1")
    prompt_builder = PromptBuilder(chat_template, checkpoint_format, checks_codes=False)
    encoder, prompts = PromptEncoder(prompt_builder, MAX_TOKENS), []
    for state, nouls, choices, scores in _SAMPLES:
        questions = parse_questions(
            {text: Noul(instructions=text) for text in nouls}
            | {k: Choice(instructions=k, criteria=dict.fromkeys(v)) for k, v in choices.items()}
            | {text: Score(instructions=text, criteria=levels) for text, levels in scores.items()}
        )
        prompts += [encoder.encode_question(state, question) for question in questions.values()]
    return prompts
