"""Text formatting shared by the terminal and HTML renderers."""

from collections.abc import Iterator

from levsgl.prompt.filters import format_as_line
from levsgl.protocol.response import Answer, Result
from levsgl.protocol.trace import WaveTrace

_MAX_BAR_COUNT = 8
_CALIBRATION_DESCRIPTIONS = {
    "labels": "calibrated on its labels",
    "general": "general calibration only",
    "none": "not calibrated",
    None: "calibration unknown",
}


def truncate_text(text: str, max_width: int) -> str:
    """Return `text` as one printable line, with its middle elided if it exceeds `max_width`."""
    if len(text) > max_width:
        text = f"{text[: max_width * 2 // 3]} … {text[-(max_width // 3) :]}"
    return "".join(char if char.isprintable() else "↵" if char == "\n" else " " for char in text)


def format_answer(answer: Answer) -> str:
    """Return the value, confidence, prediction set and abstention of `answer` as one line."""
    if answer.type == "noul":
        text = "yes" if answer.noul >= 0.5 else "no"
    else:
        value = answer.choice if answer.type == "choice" else f"{answer.score:.2f}"
        text = f"{value}, confidence {answer.confidence:.2f}"
    if answer.x_set is not None:
        text += f", set {format_as_line(answer.x_set)}"
    return f"{text}, abstains" if answer.x_abstain else text


def format_calibration(answer: Answer) -> str:
    """Return a description of `answer.x_calibration`, in parentheses."""
    return f"({_CALIBRATION_DESCRIPTIONS[answer.x_calibration]})"


def iter_bars(answer: Answer) -> Iterator[tuple[str, float]]:
    """Yield the label and probability of each bar. A Choice has 8 bars and a remainder."""
    if answer.type == "noul":
        yield "P(yes)", answer.noul
    elif answer.type == "score":
        for level, probability in answer.probabilities.items():
            yield f"{level} {format_as_line(answer.legend[level])}", probability
    else:
        ranking = sorted(answer.probabilities.items(), key=lambda entry: -entry[1])
        yield from ranking[:_MAX_BAR_COUNT]
        if remaining_options := ranking[_MAX_BAR_COUNT:]:
            yield (
                f"({len(remaining_options)} more)",
                sum(probability for _, probability in remaining_options),
            )


def format_footer(result: Result) -> str:
    """Return the model name, profile id and token counts of `result` as one line."""
    profile_text = f", profile {result.x_profile_id}" if result.x_profile_id else ""
    footer = f"{result.model}{profile_text}; {result.usage.input_tokens or 0:,} tokens"
    computed_token_count = result.usage.x_computed_tokens
    return (
        footer if computed_token_count is None else f"{footer}, {computed_token_count:,} computed"
    )


def format_wave_summary(wave_number: int, wave: WaveTrace) -> str:
    """Return the branch count, duration and token counts of `wave` as one line."""
    prompt_token_count = sum(len(branch.prefix) + len(branch.suffix) for branch in wave.branches)
    branch_text = f"{len(wave.branches)} branch{'' if len(wave.branches) == 1 else 'es'}"
    return (
        f"Wave {wave_number}: {branch_text} in {1000 * wave.seconds:,.0f} ms, "
        f"{wave.computed_tokens:,} tokens computed of {prompt_token_count:,} in their prompts"
    )
