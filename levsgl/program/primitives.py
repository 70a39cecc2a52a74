"""Typed questions inside SGLang programs, and the program that `system_one` runs.

These use only the frontend's public operations, so they also run on its stock interpreter.
"""

from collections.abc import Mapping, Sequence

import sglang as sgl
from sglang.lang.interpreter import ProgramState
from sglang.lang.ir import SglExpr

from levsgl.calibration.calibrator import Calibrator
from levsgl.errors import ProgramError
from levsgl.program.backend import RESTART_MARKER, Backend
from levsgl.program.decomposition import Plan, create_plan
from levsgl.program.encoder import count_prompt_tokens
from levsgl.program.question_scores import QuestionScores
from levsgl.program.selects import SCORES_KEY, QuestionChoicesMethod
from levsgl.prompt.builder import RenderedQuestion, RenderedState
from levsgl.prompt.chat_template import Message
from levsgl.protocol.layer_output import FINAL_LAYER
from levsgl.protocol.request import (
    Content,
    Question,
    QuestionInput,
    Questions,
    State,
    parse_questions,
    parse_state,
)
from levsgl.protocol.response import Answer

# A branch variable, so that forks inherit it. It holds the `RenderedState` while the state's user
# turn is open, and None after the first question.
_OPEN_STATE_VARIABLE = "levsgl.open_state"
_ANSWER_VARIABLE = "levsgl.answer"
_UNCALIBRATED = Calibrator()
_ROLE_FUNCTIONS = {"system": sgl.system, "user": sgl.user, "assistant": sgl.assistant}
_USER_END = sgl.user_end()
_ASSISTANT_BEGIN = sgl.assistant_begin()
_ASSISTANT_END = sgl.assistant_end()


@sgl.function
def score_questions(
    s: ProgramState, state: Content, questions: Mapping[str, Question], order_count: int = 1
) -> dict[str, QuestionScores]:
    """Write `state` once, and score each question in `order_count` forks, one per option order."""
    _write_state(s, state)
    return _score_in_forks(s, questions, order_count)


def read(s: ProgramState, state: State) -> None:
    """Begin the conversation with `state`, rendered in the decider's prompt format.

    After an earlier `read` with no `ask`, it starts again, so programs can follow one another.
    """
    content = parse_state(state)
    if _take_open_state(s):
        s += _USER_END
        s += RESTART_MARKER
    _write_state(s, content)


def count_tokens(s: ProgramState, state: State, questions: Questions | None = None) -> int:
    """Return what `Decider.count_tokens` does, inside a program."""
    return count_prompt_tokens(_get_backend(s).prompt_builder, state, questions)


def get_max_tokens(s: ProgramState) -> int:
    """Return `Decider.max_tokens`, inside a program."""
    return _get_backend(s).engine.max_prompt_length


def ask(s: ProgramState, name: str, question: QuestionInput) -> None:
    """Queue `question` as `name` in this branch. Queued questions run when an answer is read.

    One that takes several prompts, such as a long Choice, or two exits, runs at once, in forks.
    """
    questions, backend = parse_questions({name: question}), _get_single_order_backend(s)
    scores = _create_scores(backend, name, questions[name], 1)
    if not (scores.has_early_exit or create_plan(scores.question, backend.prompt_builder.format)):
        _write_question(s, name, scores, range(len(scores.question.options)))
        return
    scores = _score_in_forks(s, questions, 1)[name]
    # Later text in this branch follows the whole question and its answer, as after any other.
    rendered_question = backend.prompt_builder.render_question(scores.question)
    reply = rendered_question.replies[scores.probabilities.index(max(scores.probabilities))]
    _write_turns(s, rendered_question, _take_open_state(s), reply)
    s[name], s.stream_executor.meta_info[name] = reply, {SCORES_KEY: scores}


def answer(s: ProgramState, name: str) -> Answer:
    """Return the calibrated answer to the question that `ask` queued as `name` in this branch."""
    _wait_for_branch(s)
    scores = (s.get_meta_info(name) or {}).get(SCORES_KEY)
    if not isinstance(scores, QuestionScores):
        raise ProgramError(f"no question named {name!r} was asked in this branch")
    return scores.build_answer()


def decide(s: ProgramState, questions: Questions) -> dict[str, Answer]:
    """Ask each of `questions` in its own fork, in one batch, and return the answers by name.

    The conversation of `s` is unchanged.
    """
    _get_single_order_backend(s)
    scores_by_name = _score_in_forks(s, parse_questions(questions), 1)
    return {name: scores.build_answer() for name, scores in scores_by_name.items()}


def _write_state(s: ProgramState, state: Content) -> None:
    rendered_state = _get_backend(s).prompt_builder.render_state(state)
    _write_messages(s, rendered_state.messages)
    s[_OPEN_STATE_VARIABLE] = rendered_state


def _write_messages(s: ProgramState, messages: Sequence[Message]) -> None:
    """Write `messages`, and leave the last one, a user turn, open."""
    for role, text in messages[:-1]:
        s += _ROLE_FUNCTIONS[role](text)
    s += sgl.user_begin() + messages[-1][1]


def _create_scores(
    backend: Backend, name: str, question: Question, order_count: int
) -> QuestionScores:
    backend.calibrator.check_guarantees(name, question)
    backend.calibrator.check_codes(name, question, backend.prompt_builder.has_revised_codes)
    order_count = len(_get_option_orders(question, order_count))
    return QuestionScores(
        name, question, backend.calibrator, order_count, recorded_layers=backend.recorded_layers
    )


def _get_option_orders(question: Question, order_count: int) -> list[Sequence[int]]:
    """Return the option permutations to ask. A Score's levels are ordinal, so it has only one."""
    original_order = range(len(question.options))
    if order_count == 1 or question.type == "score":
        return [original_order]
    return [original_order, original_order[::-1]]


def _score_in_forks(
    s: ProgramState, questions: Mapping[str, Question], order_count: int
) -> dict[str, QuestionScores]:
    backend = _get_backend(s)
    backend.prompt_builder.check_question_size(questions.values())
    scores_by_name = {
        name: _create_scores(backend, name, question, order_count)
        for name, question in questions.items()
    }
    while pending_scores := [x for x in scores_by_name.values() if not x.probabilities]:
        _read_layer(s, pending_scores)
    return scores_by_name


def _read_layer(s: ProgramState, pending_scores: Sequence[QuestionScores]) -> None:
    """Read the next layer of each of `pending_scores`, in as many waves as their plans take."""
    wave: list[QuestionScores] = []
    running_plans: list[tuple[QuestionScores, Plan, list[QuestionScores]]] = []
    first_parts: dict[QuestionScores, list[QuestionScores]] = {}

    def add_parts(scores: QuestionScores, plan: Plan, part_questions: Sequence[Question]) -> None:
        parts = [
            QuestionScores(scores.name, question, _UNCALIBRATED, scores.order_count, scores)
            for question in part_questions
        ]
        wave.extend(parts)
        running_plans.append((scores, plan, parts))
        first_parts.setdefault(scores, parts)

    for scores in pending_scores:
        if plan := create_plan(scores.prompt_question, _get_backend(s).prompt_builder.format):
            add_parts(scores, plan, next(plan))
        else:
            wave.append(scores)
    while wave:
        _run_wave(s, wave)
        wave, waiting_plans, running_plans = [], running_plans, []
        for scores, plan, parts in waiting_plans:
            if scores.layer != FINAL_LAYER:
                scores.add_parts(parts, None)
                continue
            try:
                add_parts(scores, plan, plan.send([part.logprobs for part in parts]))
            except StopIteration as result:
                scores.add_parts(first_parts[scores], result.value)


def _run_wave(s: ProgramState, wave: Sequence[QuestionScores]) -> None:
    fork_inputs = [
        (scores, order)
        for scores in wave
        for order in _get_option_orders(scores.question, scores.order_count)
    ]
    forks = s.fork(len(fork_inputs))
    for fork, (scores, order) in zip(forks, fork_inputs, strict=True):
        _write_question(fork, _ANSWER_VARIABLE, scores, order)
    for fork in forks:
        _wait_for_branch(fork)


def _write_question(
    s: ProgramState, variable_name: str, scores: QuestionScores, order: Sequence[int]
) -> None:
    backend = _get_backend(s)
    backend.cancellation.raise_if_cancelled()
    rendered_question = backend.prompt_builder.render_question(scores.prompt_question, order)
    rendered_state = _take_open_state(s)
    select = sgl.select(
        variable_name,
        rendered_question.replies,
        choices_method=QuestionChoicesMethod(
            scores, rendered_question, scores.get_option_indices(order), rendered_state
        ),
    )
    _write_turns(s, rendered_question, rendered_state, select)


def _take_open_state(s: ProgramState) -> RenderedState | None:
    """Return the state whose user turn is open, if any, and mark that turn as used."""
    rendered_state = s.stream_executor.variables.get(_OPEN_STATE_VARIABLE)
    s[_OPEN_STATE_VARIABLE] = None
    # A join gathers the forks' values in a list.
    return rendered_state if isinstance(rendered_state, RenderedState) else None


def _write_turns(
    s: ProgramState,
    rendered_question: RenderedQuestion,
    rendered_state: RenderedState | None,
    reply: str | SglExpr,
) -> None:
    if not rendered_state:
        s += sgl.user_begin()
    # Submitted separately, because each `+` would build an expression list.
    s += rendered_question.text
    if rendered_state and rendered_state.trailing_text:
        s += rendered_state.trailing_text
    if rendered_state and (messages := rendered_state.get_repeated_messages(rendered_question)):
        s += _USER_END
        _write_messages(s, messages)
    assistant_prefix = rendered_question.assistant_prefix
    for expression in (_USER_END, _ASSISTANT_BEGIN, assistant_prefix, reply, _ASSISTANT_END):
        s += expression


def _wait_for_branch(s: ProgramState) -> None:
    # The stock interpreter stores a branch's error instead of raising it.
    if error := s.error():
        raise error


def _get_single_order_backend(s: ProgramState) -> Backend:
    backend = _get_backend(s)
    if backend.calibrator.orders != 1:
        raise ProgramError(
            "ask and decide use one option order, but the backend is calibrated for "
            f"orders={backend.calibrator.orders}; use decider.backend(orders=1)"
        )
    return backend


def _get_backend(s: ProgramState) -> Backend:
    backend = s.stream_executor.backend
    if not isinstance(backend, Backend):
        raise ProgramError("run this program with decider.run, or with backend=decider.backend()")
    return backend
