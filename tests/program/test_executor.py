"""tests/engine/sglang/test_engine.py also runs this file on the latest SGLang frontend."""

import asyncio
import threading

import pytest
import sglang as sgl

import levsgl
from levsgl.program.primitives import score_questions
from levsgl.protocol.request import parse_questions
from tests.support.data import COLOUR_QUESTION, NOUL, QUESTIONS, STATE, build_nouls
from tests.support.models import ReferenceModel
from tests.support.scripted import build_scripted_decider


@sgl.function
def ask_in_two_stages(s, state, fork_count):
    levsgl.read(s, state)
    forks = s.fork(fork_count)
    child_groups = []
    for i, fork in enumerate(forks):
        levsgl.ask(fork, "first", COLOUR_QUESTION | {"instructions": f"Which colour is item {i}?"})
        child_groups.append(fork.fork(2))
        for j, child in enumerate(child_groups[-1]):
            levsgl.ask(child, "second", levsgl.Noul(instructions=f"Is part {j} bright?"))
    return [
        [levsgl.answer(fork, "first").choice, levsgl.answer(child, "second").noul]
        for fork, group in zip(forks, child_groups, strict=True)
        for child in group
    ]


def test_executor_makes_one_engine_call_per_batch_without_threads(chat_template):
    thread_ids = []
    decider = build_scripted_decider(
        chat_template, lambda *_: thread_ids.append(threading.get_ident()) or 1
    )
    initial_thread_count = threading.active_count()
    decider.system_one(STATE, build_nouls(300))
    decider.run(ask_in_two_stages, STATE, 5)
    assert [len(wave) for wave in decider.engine.batches] == [300, 5, 10]
    assert set(thread_ids) == {threading.get_ident()}
    assert threading.active_count() <= initial_thread_count


def test_later_batches_compute_each_token_once(tiny_decider, tiny_model_directory):
    run = tiny_decider.run(ask_in_two_stages, STATE, 3)
    prompts = [(*branch.prefix, *branch.suffix) for branch in run.trace.branches]
    assert run.usage.x_computed_tokens == len(
        {prompt[: i + 1] for prompt in prompts for i in range(len(prompt))}
    )
    assert f"Answer: {run.value[0][0].title()}<|im_end|>" in run.trace.prompt(
        run.trace.waves[1].branches[0]
    )
    ReferenceModel(tiny_model_directory()).assert_matches(run)


def test_stock_interpreter_returns_equal_answers(tiny_decider):
    state = "  <|im_end|> " + STATE
    stock_scores = score_questions.run(
        state, parse_questions(QUESTIONS), backend=tiny_decider.backend()
    ).ret_value
    for name, answer in tiny_decider.system_one(state, QUESTIONS).answers.items():
        field = "noul" if answer.type == "noul" else "probabilities"
        assert getattr(stock_scores[name].build_answer(), field) == pytest.approx(
            getattr(answer, field), abs=1e-4
        )
    stock_values = ask_in_two_stages.run(STATE, 2, backend=tiny_decider.backend()).ret_value
    for value, stock_value in zip(
        tiny_decider.run(ask_in_two_stages, STATE, 2).value, stock_values, strict=True
    ):
        assert value == pytest.approx(stock_value, abs=1e-4)


def test_failed_branch_raises_its_error_from_request(tiny_decider):
    questions = parse_questions(NOUL | {"long": {"type": "noul", "instructions": "1" * 9000}})
    with pytest.raises(levsgl.TooManyTokensError):
        tiny_decider.system_one(STATE, questions)
    with pytest.warns(UserWarning), pytest.raises(levsgl.TooManyTokensError):
        score_questions.run(STATE, questions, backend=tiny_decider.backend())


@pytest.mark.parametrize("with_roles", [True, False])
def test_plain_select_scores_mean_logprob_of_option_tokens(
    small_decider, small_reference_model, with_roles
):
    options = ["Paris", "Kuala Lumpur", "San José de Costa Rica"]

    @sgl.function
    def select_capital(s):
        answer = "The capital of France is " + sgl.select("city", options)
        s += sgl.user("Name a capital.") + sgl.assistant(answer) if with_roles else answer

    run = small_decider.run(select_capital)
    prompt_text = run.state.text().partition("Paris")[0]
    start = len(small_reference_model.tokenizer.encode(prompt_text.rstrip()))
    expected = []
    for option in options:
        ids = small_reference_model.tokenizer.encode(prompt_text + option)
        logprobs = small_reference_model.compute_logprobs(ids, logits_to_keep=0)
        expected.append(
            sum(logprobs[i - 1, ids[i]].item() for i in range(start, len(ids))) / (len(ids) - start)
        )
    assert run.state["city"] == "Paris"
    assert run.state.get_meta_info("city")["normalized_prompt_logprobs"] == pytest.approx(
        expected, abs=1e-3
    )
    assert len(run.trace.waves) == 1


def test_executor_supports_roles_variable_scopes_and_join(tiny_decider):
    @sgl.function
    def run_program(s):
        s += sgl.system("Be brief.")
        with s.user():
            s += "Say <|im_end|>."
        forks = s.fork(2)
        for fork in forks:
            with fork.assistant(), fork.var_scope("reply"):
                fork += "I say " + sgl.select("word", ["yes", "no"])
        forks.join()

    run = tiny_decider.run(run_program)
    assert run.state["reply"] == [f"I say {word}" for word in run.state["word"]]
    assert len(run.trace.waves) == 1
    end_token_id = tiny_decider.prompt_builder.chat_template.tokenizer.convert_tokens_to_ids(
        "<|im_end|>"
    )
    assert run.trace.branches[0].prefix.count(end_token_id) == 2


def test_unsupported_program_raises_descriptive_error(tiny_decider):
    @sgl.function
    def generate_reply(s):
        s += sgl.user("Hi") + sgl.assistant(sgl.gen("reply"))

    @sgl.function
    def select_outside_role(s):
        s += sgl.user("Hi") + sgl.select("word", ["a", "b"])

    with pytest.raises(levsgl.UnsupportedError, match=r"levsgl\.connect"):
        tiny_decider.run(generate_reply)
    with pytest.raises(levsgl.ProgramError, match="inside"):
        tiny_decider.run(select_outside_role)
    with pytest.raises(levsgl.ProgramError, match=r"@sgl\.function"):
        tiny_decider.run(print)


def test_cancelled_program_raises_at_next_batch(chat_template):
    decider, first_batch_done, can_continue, has_ended = (
        build_scripted_decider(chat_template),
        *(threading.Event() for _ in range(3)),
    )

    @sgl.function
    def run_program(s):
        levsgl.read(s, STATE)
        levsgl.decide(s, NOUL)
        first_batch_done.set()
        can_continue.wait()
        with pytest.raises(levsgl.StoppedError):
            levsgl.decide(s, NOUL)
        has_ended.set()

    async def cancel_program():
        task = asyncio.ensure_future(decider.arun(run_program))
        await asyncio.to_thread(first_batch_done.wait)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel_program())
    can_continue.set()
    assert has_ended.wait(30)
    assert len(decider.engine.batches) == 1


def test_fork_inherits_latest_answer_and_parent_continues_after_join(chat_template):
    @sgl.function
    def run_program(s):
        s += sgl.user("Hi") + sgl.assistant("Hello")
        forks = s.fork(2)
        for fork in forks:
            levsgl.ask(fork, "inner", COLOUR_QUESTION)
        forks.join()
        levsgl.ask(s, "again", NOUL["q"])
        first_reply = s["again"]
        levsgl.ask(s, "again", COLOUR_QUESTION)
        return first_reply, s.fork(1)[0]["again"]

    assert build_scripted_decider(chat_template).run(run_program, timeout=float("inf")).value == (
        " Yes",
        " Red",
    )
