"""Checks of a decider's configuration, each with a remedy for its failure."""

import math
from dataclasses import dataclass
from typing import Any

from levsgl.errors import LevsglError
from levsgl.program.encoder import PromptEncoder
from levsgl.program.engine_answerer import EngineAnswerer
from levsgl.protocol.request import parse_questions
from levsgl.workflows.benchmark import add_random_prefix

_STATE = "I was charged twice for my blue kettle. This is terrible and I am furious. Refund me now."
_QUESTIONS_AND_ANSWERS: dict[str, tuple[dict[str, Any], str]] = {
    "refund": ({"type": "noul", "instructions": "Does the writer ask for a refund?"}, "true"),
    "happy": ({"type": "noul", "instructions": "Is the writer happy?"}, "false"),
    "colour": (
        {
            "type": "choice",
            "instructions": "What colour is the kettle?",
            "criteria": dict.fromkeys(["red", "green", "blue"]),
        },
        "blue",
    ),
    "product": (
        {
            "type": "choice",
            "instructions": "Which product is named?",
            "criteria": dict.fromkeys(["laptop", "kettle", "sofa"]),
        },
        "kettle",
    ),
    "mood": (
        {
            "type": "score",
            "instructions": "How does the writer feel?",
            "criteria": ["Angry", "Neutral", "Delighted"],
        },
        "0",
    ),
}
_QUESTIONS = {name: question for name, (question, _) in _QUESTIONS_AND_ANSWERS.items()}


@dataclass(frozen=True)
class DiagnosticResult:
    name: str
    has_passed: bool
    detail: str
    remediation_hint: str


def run_diagnostics(decider: EngineAnswerer) -> list[DiagnosticResult]:
    """Run every check on `decider`, without its calibration, and return one finding for each."""
    checks = [
        (
            "chat template",
            _check_chat_template,
            "Use an instruction-tuned model with its own tokenizer files.",
        ),
        (
            "label codes",
            _check_label_codes,
            "Use a format whose codes are single tokens here, or fewer options.",
        ),
        (
            "probability on the labels",
            _check_label_mass,
            "The model predicts tokens other than the label codes. Pass the format that it was "
            "trained on as --format, or run levsgl train.",
        ),
        (
            "prefix sharing",
            _check_prefix_sharing,
            "On SGLang, drop --disable-radix-cache and --enable-mis, and give a router "
            "--policy manual. Embedded, use a model family that docs/models.md lists.",
        ),
        (
            "easy questions",
            _check_reference_questions,
            "Use a larger model, or run levsgl train on your own labels.",
        ),
    ]
    diagnostics = []
    for name, check, remediation_hint in checks:
        try:
            has_passed, detail = check(decider.with_profile(None))
        except LevsglError as error:
            has_passed, detail = False, str(error)
        diagnostics.append(DiagnosticResult(name, has_passed, detail, remediation_hint))
    return diagnostics


def _check_chat_template(decider: EngineAnswerer) -> tuple[bool, str]:
    chat_template = decider.prompt_builder.chat_template
    messages = [
        (role, text.replace(chat_template.prompt_tokenizer.boundary, ""))
        for role, text in decider.prompt_builder.render_opening_messages(_STATE)
    ]
    actual_ids = chat_template.prompt_tokenizer.encode(
        chat_template.render([*messages, ("assistant", "")])
    )
    expected_ids = chat_template.tokenizer.apply_chat_template(
        [{"role": role, "content": text} for role, text in messages],
        add_generation_prompt=True,
        enable_thinking=False,
        return_dict=False,
    )
    is_equal = list(actual_ids) == expected_ids
    return (
        is_equal,
        f"token ids {'equal' if is_equal else 'differ from'} apply_chat_template's, thinking off",
    )


def _check_label_codes(decider: EngineAnswerer) -> tuple[bool, str]:
    max_options = decider.prompt_builder.format.max_options
    max_option_question = {
        "type": "choice",
        "criteria": {f"option {i}": None for i in range(max_options)},
    }
    rendered_questions = [
        decider.prompt_builder.render_question(question)
        for question in parse_questions({**_QUESTIONS, "wide": max_option_question}).values()
    ]
    is_distinct = all(
        len(set(rendered_question.label_token_ids)) == len(rendered_question.label_token_ids)
        for rendered_question in rendered_questions
    )
    return (
        is_distinct,
        f"{len(set(rendered_questions[-1].label_token_ids))} distinct one-token codes",
    )


def _check_label_mass(decider: EngineAnswerer) -> tuple[bool, str]:
    encoder = PromptEncoder(decider.prompt_builder, decider.engine.max_prompt_length)
    prompts = [
        encoder.encode_question(_STATE, question)._replace(normalize_over_vocabulary=True)
        for question in parse_questions(_QUESTIONS).values()
    ]
    output = decider.engine.score(prompts, decider.get_cache_scope("high")).result()
    label_masses = [sum(map(math.exp, logprobs)) for logprobs in output.logprobs]
    mean_mass = sum(label_masses) / len(label_masses)
    return mean_mass > 0.5, f"{mean_mass:.0%} on average, {min(label_masses):.0%} minimum"


def _check_prefix_sharing(decider: EngineAnswerer) -> tuple[bool, str]:
    state = add_random_prefix(" ".join([_STATE] * 20))
    cold_usage, cached_usage = (decider.system_one(state, _QUESTIONS).usage for _ in range(2))
    input_count = cold_usage.input_tokens or 0
    cold_count = cold_usage.x_computed_tokens or 0
    cached_count = cached_usage.x_computed_tokens or 0
    # On SGLang, hybrid models reuse a prefix in multiples of 64 tokens.
    token_tolerance = 64 * len(_QUESTIONS)
    return (
        cold_count <= input_count + token_tolerance and cached_count <= token_tolerance,
        f"{cold_count:,} tokens computed of {input_count:,} when cold, then {cached_count:,}",
    )


def _check_reference_questions(decider: EngineAnswerer) -> tuple[bool, str]:
    probabilities = decider.system_one(_STATE, _QUESTIONS).probabilities
    failed_names = [
        name
        for name, (_, expected_option) in _QUESTIONS_AND_ANSWERS.items()
        if probabilities[name][expected_option] < max(probabilities[name].values())
    ]
    detail = f"{len(_QUESTIONS) - len(failed_names)} of {len(_QUESTIONS)} correct"
    return (
        not failed_names,
        f"{detail}; incorrect: {', '.join(failed_names)}" if failed_names else detail,
    )
