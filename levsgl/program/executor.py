"""Runs unchanged `@sgl.function` bodies with one engine call per select batch and no threads.

A branch that reaches a select is suspended, and its later expressions are queued. When the program
reads from a suspended branch, all pending selects go to the engine in one batch. This is the only
file that overrides the frontend's internals.
"""

import inspect
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.lang import ir
from sglang.lang.interpreter import ProgramState, StreamExecutor

from levsgl.errors import ProgramError
from levsgl.program.backend import RESTART_MARKER, Backend
from levsgl.program.encoder import ConversationSnapshot, ConversationTurns
from levsgl.program.selects import SelectOperation

type Expression = str | ir.SglExpr | partial[None]
"""Text, a frontend expression, or a deferred fork."""


class _BatchScheduler:
    """The suspended branches of one program, and the selects and generations they wait for."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.selects: list[tuple[BatchingExecutor, SelectOperation]] = []
        self.generations: list[tuple[BatchingExecutor, ConversationSnapshot, ir.SglGen]] = []
        self._error: BaseException | None = None

    def run_next_batch(self) -> bool:
        """Run the pending selects, or else the pending generations. Return False if none are."""
        if self._error:
            raise self._error
        try:
            if self.selects:
                selects, self.selects = self.selects, []
                decisions = self.backend.select_batch([select for _, select in selects])
                for (branch, select), decision in zip(selects, decisions, strict=True):
                    branch.resume(select.name, decision.decision, decision.meta_info)
            elif self.generations:
                generations, self.generations = self.generations, []
                outputs = self.backend.generate_batch(
                    [
                        (snapshot, branch._resolve_sampling_params(generation.sampling_params))
                        for branch, snapshot, generation in generations
                    ]
                )
                for (branch, _, generation), (text, meta_info) in zip(
                    generations, outputs, strict=True
                ):
                    branch.resume(generation.name, text, meta_info)
            else:
                return False
        except BaseException as error:
            self._error = error
            raise
        return True


class BatchingExecutor(StreamExecutor):  # type: ignore[misc]
    stream = False
    default_sampling_para = ir.SglSamplingParams(stop=[], stop_token_ids=[])

    # The base constructor is skipped: its id, queue and events are most of a branch's cost.
    def __init__(
        self, scheduler: _BatchScheduler, variables: dict[str, Any], is_suspended: bool
    ) -> None:
        self.backend = scheduler.backend
        self.chat_template = scheduler.backend.chat_template
        self.variables = variables
        self.meta_info: dict[str, Any] = {}
        self.cur_role: str | None = None
        self._scheduler = scheduler
        self._turns: ConversationTurns = ()
        self._snapshot: ConversationSnapshot | None = None
        self._queue: deque[Expression] = deque()
        self._is_suspended = is_suspended
        self._appended_texts: list[str] = []
        """The text added since the fork that made this branch."""

    def submit(self, expr: Expression) -> None:
        if self._is_suspended or self._queue:
            self._queue.append(expr)
        else:
            self._execute(expr)
        if self._queue:
            self._drain_queue()

    def resume(self, name: str | None, text: str, meta_info: dict[str, Any]) -> None:
        """Append `text`, store it as variable `name`, and run the queued expressions."""
        if name is not None:
            self.variables[name], self.meta_info[name] = text, meta_info
        self._append_text(text)
        self._is_suspended = False
        self._drain_queue()

    def sync(self) -> None:
        while self._is_suspended:
            if not self._scheduler.run_next_batch():
                raise ProgramError("a branch waits for a value that no select will produce")

    def get_var(self, name: str) -> Any:
        self.sync()
        return self.variables[name]

    def get_meta_info(self, name: str, timeout: float | None = None) -> Any:
        self.sync()
        return self.meta_info.get(name)

    def fork(
        self, size: int = 1, position_ids_offset: list[int] | None = None
    ) -> list["BatchingExecutor"]:
        """Return `size` child branches. If this branch is suspended, they start when it resumes."""
        children = [
            BatchingExecutor(self._scheduler, dict(self.variables), True) for _ in range(size)
        ]
        self.submit(partial(self._start_children, children))
        return children

    def text(self) -> str:
        chat_template = self.backend.prompt_builder.chat_template
        messages = [(message["role"], message["content"]) for message in self.messages()]
        text = chat_template.render(messages, is_closed=self.cur_role is None) if messages else ""
        return str(chat_template.prompt_tokenizer.restore_added_tokens(text))

    def messages(self) -> list[dict[str, str]]:
        self.sync()
        return [{"role": role, "content": "".join(fragments)} for role, fragments in self._turns]

    def error(self) -> None:
        """Return None: errors are raised by `sync`, and never stored."""
        self.sync()

    def end(self) -> None:
        pass

    def _drain_queue(self) -> None:
        while self._queue and not self._is_suspended:
            self._execute(self._queue.popleft())

    def _execute(self, expr: Expression) -> None:
        if expr is RESTART_MARKER:
            self._turns, self._snapshot = (), None
        elif isinstance(expr, str):
            self._append_text(expr)
        elif isinstance(expr, ir.SglConstantText):
            self._append_text(str(expr.value))
        elif isinstance(expr, ir.SglExprList):
            self._queue.extendleft(reversed(expr.expr_list))
        elif isinstance(expr, ir.SglRoleBegin):
            if self.cur_role:
                raise ProgramError(f"sgl.{expr.role} began inside the open {self.cur_role} turn")
            self.cur_role = expr.role
            self._turns += ((expr.role, ()),)
        elif isinstance(expr, ir.SglRoleEnd):
            self.cur_role = None
        elif isinstance(expr, ir.SglSelect):
            select = SelectOperation(
                expr.name, self._suspend_branch(), expr.choices, expr.choices_method
            )
            self._scheduler.selects.append((self, select))
        elif isinstance(expr, ir.SglGen):
            self._scheduler.generations.append((self, self._suspend_branch(), expr))
        elif isinstance(expr, ir.SglVarScopeBegin):
            self.variables[expr.name] = len(self._appended_texts)
        elif isinstance(expr, ir.SglVarScopeEnd):
            self.variables[expr.name] = "".join(self._appended_texts[self.variables[expr.name] :])
        elif isinstance(expr, ir.SglConcateAndAppend):
            for state in expr.states:
                state.sync()
                self._append_text("".join(state.stream_executor._appended_texts))
        elif isinstance(expr, partial):
            expr()
        else:
            raise ProgramError(f"levsgl cannot run {type(expr).__name__} in a program")

    def _append_text(self, text: str) -> None:
        if self.cur_role is None and (not self._turns or self._turns[-1][0]):
            self._turns += (("", ()),)
        role, fragments = self._turns[-1]
        self._turns = (*self._turns[:-1], (role, (*fragments, text)))
        self._appended_texts.append(text)

    def _suspend_branch(self) -> ConversationSnapshot:
        if self.cur_role is None:
            self._append_text("")
        self._is_suspended = True
        self._snapshot = ConversationSnapshot(self._turns, self._snapshot)
        return self._snapshot

    def _start_children(self, children: list["BatchingExecutor"]) -> None:
        roles = [role for role, _ in self._turns]
        # Many chat templates reject a conversation that has no user turn.
        if "user" in roles or roles == [""]:
            self._snapshot = ConversationSnapshot(
                self._turns, self._snapshot, is_closed=self.cur_role is None and roles != [""]
            )
        selected_values = {name: self.variables[name] for name in self.meta_info}
        for child in children:
            child._turns, child._snapshot, child.cur_role = (
                self._turns,
                self._snapshot,
                self.cur_role,
            )
            child.variables = self.variables | child.variables | selected_values
            child.meta_info.update(self.meta_info)
            child._is_suspended = False
            child._drain_queue()


def _check_body_has_run(body: Callable[..., Any], return_value: object) -> None:
    """Raise `ProgramError` if calling `body` only created a coroutine or a generator."""
    if inspect.iscoroutine(return_value):
        return_value.close()  # Prevents the warning that it was never awaited.
    elif not inspect.isasyncgen(return_value) and not (
        inspect.isgenerator(return_value) and inspect.isgeneratorfunction(inspect.unwrap(body))
    ):
        return
    raise ProgramError(
        f"program {body.__name__!r} is an async or generator function, so its body did not run; "
        "define it with a plain def and return, and use decider.arun to await it"
    )


def execute_program(
    program: ir.SglFunction, backend: Backend, /, *args: object, **kwargs: object
) -> ProgramState:
    """Run the `@sgl.function` `program` to completion, and return its `ProgramState`."""
    if not isinstance(program, ir.SglFunction):
        raise ProgramError(f"{program!r} is not a program; decorate it with @sgl.function")
    scheduler = _BatchScheduler(backend)
    state = ProgramState(BatchingExecutor(scheduler, {}, False))
    body: Callable[..., Any] = program.func
    state.ret_value = body(state, *args, **kwargs, **program.bind_arguments)
    _check_body_has_run(body, state.ret_value)
    while scheduler.run_next_batch():
        pass
    return state
