"""The decider, which answers each call by running an SGLang program on its engine."""

import asyncio
import copy
import logging
import os
import re
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypedDict, Unpack, overload

from pydantic import BaseModel
from sglang.lang.interpreter import ProgramState
from sglang.lang.ir import SglFunction

from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.profile import Profile
from levsgl.engine.base import CacheScope, Engine, detach_on_fork
from levsgl.errors import CalibrationError, RequestError, UnsupportedError
from levsgl.models.identity import ModelIdentity
from levsgl.pinning import Pinned, apin_state, pin_state
from levsgl.program.backend import Backend, create_token_decoder
from levsgl.program.cancellation import CancellationToken
from levsgl.program.encoder import count_prompt_tokens
from levsgl.program.executor import execute_program
from levsgl.program.exits import check_exit_probe, check_hidden_state_support, get_exit_depth
from levsgl.program.primitives import score_questions
from levsgl.program.worker_pool import WorkerPool
from levsgl.prompt.builder import PromptBuilder
from levsgl.prompt.format import find_format_version
from levsgl.protocol.error_policy import ErrorPolicy, MaxError
from levsgl.protocol.layer_output import FINAL_LAYER
from levsgl.protocol.options import RequestOptions, build_request_body
from levsgl.protocol.request import (
    Effort,
    Question,
    Questions,
    Request,
    State,
    parse_body,
    parse_questions,
)
from levsgl.protocol.response import Result, Usage, convert_to_response_model
from levsgl.protocol.schema_conversion import Judged, build_judged, parse_schema_questions
from levsgl.protocol.trace import CacheView, Trace
from levsgl.utils.concurrency import map_with_index
from levsgl.utils.process import check_owner_process

_HOSTED_MODEL_PATTERN = re.compile(r"([\w@~.-]{1,64}[/:])?jev(-(latest|preview|v?\d[\w.-]*))?")

_log = logging.getLogger("levsgl")


class _JudgeKeywords(TypedDict, total=False):
    model: str | None
    timeout: float | None
    effort: Effort
    orders: int


@dataclass(frozen=True)
class Run:
    """The outcome of a program."""

    value: Any
    """The program's return value."""
    state: ProgramState
    """SGLang's state, with the program's variables and text."""
    usage: Usage
    trace: Trace

    def _repr_html_(self) -> str:
        return self.trace._repr_html_()


class Decider:
    """Created by `levsgl.load` or `levsgl.connect`. Safe to share among threads and tasks."""

    def __init__(
        self,
        engine: Engine,
        prompt_builder: PromptBuilder,
        identity: ModelIdentity,
        profile: Profile | None = None,
        *,
        strict: bool = True,
    ) -> None:
        """With `strict`, an effort or order count that `profile` lacks raises an error.

        Without it, such requests are uncalibrated, and the first of each logs a warning.
        """
        detach_on_fork(engine)
        self.engine = engine
        self.prompt_builder = prompt_builder
        self.identity = identity
        self.profile = profile
        self.model_aliases: tuple[str, ...] = ()
        """The SGLang server's names for the model, which requests may also send as `model`."""
        self.worker_pool = WorkerPool()
        self._is_strict = strict
        self._cache_salt = ""
        self._recorded_layers: tuple[int, ...] | None = None
        self._is_view = False
        self._owner_pid = os.getpid()

    @property
    def model(self) -> str:
        return self.identity.model

    @property
    def profile(self) -> Profile | None:
        return self._profile

    @profile.setter
    def profile(self, profile: Profile | None) -> None:
        if profile:
            check_hidden_state_support(self.engine, profile)
        self._profile = profile
        # The id hashes the whole profile, which is too slow for each request.
        self._profile_id = profile.id if profile else None
        self._verified_exit_probes: set[str] = set()
        self._logged_modes: set[tuple[Effort, int]] = set()

    @overload
    def system_one(
        self,
        state: State,
        questions: Questions,
        *,
        model: str | None = None,
        timeout: float | None = None,
        effort: Effort = "high",
        orders: int = 1,
        response_model: None = None,
    ) -> Result: ...

    @overload
    def system_one[Model: BaseModel](
        self,
        state: State,
        questions: Questions,
        *,
        model: str | None = None,
        timeout: float | None = None,
        effort: Effort = "high",
        orders: int = 1,
        response_model: type[Model] | None,
    ) -> Model: ...

    def system_one(
        self,
        state: State,
        questions: Questions,
        *,
        model: str | None = None,
        timeout: float | None = None,
        effort: Effort = "high",
        orders: int = 1,
        response_model: type[BaseModel] | None = None,
    ) -> BaseModel:
        """Return the answers to `questions` about `state`, as `response_model` if it is set.

        `timeout` is in seconds. `effort="low"` uses an early exit, and "auto" uses it where it is
        confident. `orders=2` averages over the original and the reversed option order.
        """
        options = RequestOptions(effort, orders, timeout)
        body = build_request_body(state, questions, options, model)
        result = self.respond(body, CancellationToken(options.timeout))
        return convert_to_response_model(result, response_model)

    @overload
    async def asystem_one(
        self,
        state: State,
        questions: Questions,
        *,
        model: str | None = None,
        timeout: float | None = None,
        effort: Effort = "high",
        orders: int = 1,
        response_model: None = None,
    ) -> Result: ...

    @overload
    async def asystem_one[Model: BaseModel](
        self,
        state: State,
        questions: Questions,
        *,
        model: str | None = None,
        timeout: float | None = None,
        effort: Effort = "high",
        orders: int = 1,
        response_model: type[Model] | None,
    ) -> Model: ...

    async def asystem_one(
        self,
        state: State,
        questions: Questions,
        *,
        model: str | None = None,
        timeout: float | None = None,
        effort: Effort = "high",
        orders: int = 1,
        response_model: type[BaseModel] | None = None,
    ) -> BaseModel:
        """The async form of `system_one`. Cancelling it drops the remaining work."""
        options = RequestOptions(effort, orders, timeout)
        respond = partial(self.respond, build_request_body(state, questions, options, model))
        result = await self.worker_pool.run_cancellable(respond, options.timeout)
        return convert_to_response_model(result, response_model)

    def respond(self, body: object, cancellation: CancellationToken | None = None) -> Result:
        """Validate the JSON request `body`, and return its answers."""
        return self.answer_request(parse_body(Request, body), cancellation)

    def answer_request(
        self,
        request: Request,
        cancellation: CancellationToken | None = None,
        *,
        has_label_mass: bool = False,
    ) -> Result:
        """With `has_label_mass`, the result's logprobs are normalized over the vocabulary."""
        is_known_model = request.model in (None, self.model, *self.model_aliases)
        if not is_known_model and not _HOSTED_MODEL_PATTERN.fullmatch(request.model or ""):
            raise RequestError(
                f"Unknown model: {request.model!s:.80}. Use jev-latest or {self.model}"
            )
        options = RequestOptions(request.x_effort, request.x_orders)
        backend = self._create_backend(options, cancellation)
        backend.has_label_mass = has_label_mass
        scores_by_name = execute_program(
            score_questions, backend, request.state, request.questions, options.orders
        ).ret_value
        result = Result(
            model=self.model,
            answers={name: scores.build_answer() for name, scores in scores_by_name.items()},
            usage=backend.usage,
            x_calibrated=all(
                scores.calibration_kind == "labels" for scores in scores_by_name.values()
            ),
            x_profile_id=self._profile_id,
        )
        layer_outputs = {name: scores.outputs for name, scores in scores_by_name.items()}
        result.set_local_details(layer_outputs, backend.engine_seconds, backend.trace)
        return result

    def map(
        self,
        states: Iterable[State],
        questions: Questions,
        *,
        effort: Effort = "high",
        orders: int = 1,
        concurrency: int = 32,
    ) -> Generator[Result, None, None]:
        """Yield the answers to `questions` for each of `states` in order, `concurrency` at once.

        An error from `states`, or for one state, is raised after the results that precede it.
        """
        is_iterable = isinstance(states, Iterable) or hasattr(states, "__getitem__")
        if (
            not is_iterable
            or isinstance(states, str | bytes | Mapping)
            or hasattr(states, "columns")
        ):
            raise RequestError("map takes an iterable of states, such as a list or one column")
        options, cancellation = RequestOptions(effort, orders), CancellationToken()
        # Checked first, so that an invalid question is not attributed to the first state.
        self._check_questions(parse_questions(questions), options)

        def answer_state(index: int, state: State) -> Result:
            try:
                return self.respond(build_request_body(state, questions, options), cancellation)
            except RequestError as error:
                indexed_error = copy.copy(error)
                indexed_error.args = (f"state at index {index}: {error}",)
                raise indexed_error from None

        return map_with_index(answer_state, states, concurrency, cancellation.cancel)

    def _check_questions(self, questions: Mapping[str, Question], options: RequestOptions) -> None:
        calibrator = self.get_calibrator(options.effort, options.orders)
        for name, question in questions.items():
            calibrator.check_effort(name, question)
            calibrator.check_guarantees(name, question)

    @overload
    def judge[Model: BaseModel](
        self,
        state: State,
        schema: type[Model],
        *,
        max_error: None = None,
        **options: Unpack[_JudgeKeywords],
    ) -> Judged[Model]: ...

    @overload
    def judge[Model: BaseModel](
        self,
        state: State,
        schema: type[Model],
        *,
        max_error: MaxError,
        **options: Unpack[_JudgeKeywords],
    ) -> Judged[Model | None]: ...

    def judge(
        self,
        state: State,
        schema: type[BaseModel],
        *,
        max_error: MaxError = None,
        **options: Unpack[_JudgeKeywords],
    ) -> Judged[Any]:
        """Return an instance of `schema`, from `build_questions(schema)` in one request.

        With `max_error`, a rate or rates by question, the value is None if a question abstains.
        """
        result = self.system_one(state, _build_limited_questions(schema, max_error), **options)
        return build_judged(schema, result, max_error is not None)

    @overload
    async def ajudge[Model: BaseModel](
        self,
        state: State,
        schema: type[Model],
        *,
        max_error: None = None,
        **options: Unpack[_JudgeKeywords],
    ) -> Judged[Model]: ...

    @overload
    async def ajudge[Model: BaseModel](
        self,
        state: State,
        schema: type[Model],
        *,
        max_error: MaxError,
        **options: Unpack[_JudgeKeywords],
    ) -> Judged[Model | None]: ...

    async def ajudge(
        self,
        state: State,
        schema: type[BaseModel],
        *,
        max_error: MaxError = None,
        **options: Unpack[_JudgeKeywords],
    ) -> Judged[Any]:
        """The async form of `judge`."""
        result = await self.asystem_one(
            state, _build_limited_questions(schema, max_error), **options
        )
        return build_judged(schema, result, max_error is not None)

    @property
    def max_tokens(self) -> int:
        """The longest prompt: a state and one question."""
        return self.engine.max_prompt_length

    def count_tokens(self, state: State, questions: Questions | None = None) -> int:
        """Return the tokens of `state`, or of its longest prompt for `questions`.

        They fit if that is at most `max_tokens`.
        """
        return count_prompt_tokens(self.prompt_builder, state, questions)

    def run(
        self,
        program: SglFunction,
        /,
        *args: object,
        effort: Effort = "high",
        timeout: float | None = None,
        **kwargs: object,
    ) -> Run:
        """Run the `@sgl.function` `program` with `args` and `kwargs`, within `timeout` seconds."""
        options = RequestOptions(effort, timeout=timeout)
        return self._run_program(program, args, kwargs, options)

    async def arun(
        self,
        program: SglFunction,
        /,
        *args: object,
        effort: Effort = "high",
        timeout: float | None = None,
        **kwargs: object,
    ) -> Run:
        """The async form of `run`. After cancellation, `program` raises at its next select."""
        options = RequestOptions(effort, timeout=timeout)
        run_program = partial(self._run_program, program, args, kwargs, options)
        return await self.worker_pool.run_cancellable(run_program, options.timeout)

    def _run_program(
        self,
        program: SglFunction,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        options: RequestOptions,
        cancellation: CancellationToken | None = None,
    ) -> Run:
        backend = self._create_backend(options, cancellation)
        state = execute_program(program, backend, *args, **kwargs)
        return Run(state.ret_value, state, backend.usage, backend.trace)

    def pin(self, state: State, *, effort: Effort = "high", timeout: float | None = None) -> Pinned:
        """Compute `state`, and keep it cached until the returned pin is closed."""
        options = RequestOptions(effort, timeout=timeout)
        return pin_state(self, state, options, CancellationToken(options.timeout))

    async def apin(
        self, state: State, *, effort: Effort = "high", timeout: float | None = None
    ) -> Pinned:
        """The async form of `pin`."""
        return await apin_state(self, state, RequestOptions(effort, timeout=timeout))

    def backend(self, effort: Effort = "high", orders: int = 1) -> Backend:
        """Return a backend for SGLang's stock interpreter: `program.run(..., backend=...)`."""
        return self._create_backend(RequestOptions(effort, orders))

    def _create_backend(
        self, options: RequestOptions, cancellation: CancellationToken | None = None
    ) -> Backend:
        calibrator = self.get_calibrator(options.effort, options.orders)
        if not self.engine.layer_count and calibrator.exit_probe not in self._verified_exit_probes:
            check_exit_probe(self, calibrator)
            self._verified_exit_probes.add(calibrator.exit_probe)
        scope = self.get_cache_scope(options.effort, options.orders)
        if self._recorded_layers and self.engine.layer_count:
            depths = tuple(sorted(set(self._recorded_layers) - {FINAL_LAYER}))
            scope = scope._replace(captured_depths=depths)
        return Backend(
            self.engine,
            self.prompt_builder,
            calibrator,
            scope,
            cancellation or CancellationToken(options.timeout),
            self._recorded_layers,
        )

    def get_calibrator(self, effort: Effort = "high", orders: int = 1) -> Calibrator:
        """Return the calibrator for requests with `effort` and `orders`."""
        if orders not in (1, 2):
            raise RequestError(f"orders must be 1 or 2, not {orders!r:.40}")
        calibrator = self.profile.find_calibrator(effort, orders) if self.profile else None
        get_exit_depth(self.engine, effort, calibrator)  # Raises if the effort cannot run.
        if calibrator is None and self.profile:
            self._report_missing_calibrator(effort, orders)
        return calibrator or Calibrator()

    def has_revised_codes(self, question: Question) -> bool:
        return self.prompt_builder.has_revised_codes(question)

    def _report_missing_calibrator(self, effort: Effort, orders: int) -> None:
        message = (
            f"the calibration profile was not fitted for effort {effort!r} with {orders} "
            f"option order(s); run levsgl calibrate with --effort {effort} --orders {orders}"
        )
        if self._is_strict:
            raise CalibrationError(message)
        if (effort, orders) not in self._logged_modes:
            self._logged_modes.add((effort, orders))
            _log.warning("levsgl: probabilities are uncalibrated: %s", message)

    def get_cache_scope(self, effort: Effort, orders: int = 1) -> CacheScope:
        """Return the scope of this decider's cache partition at `effort`."""
        check_owner_process(self._owner_pid)
        calibrator = self.profile.find_calibrator(effort, orders) if self.profile else None
        return CacheScope(self._cache_salt, effort, get_exit_depth(self.engine, effort, calibrator))

    def partitioned(self, name: str) -> Self:
        """Return a decider on the same engine that shares no cache entry outside `name`."""
        if not self.engine.can_partition():
            raise UnsupportedError(
                "this engine cannot partition its cache (sglang-router drops cache_salt); "
                "use one key, or one SGLang server without a router"
            )
        decider = self._create_view()
        decider._cache_salt = name
        # A prompt builder caches questions, so its timing would reveal other partitions' text.
        decider.prompt_builder = self.prompt_builder.copy()
        return decider

    def with_profile(self, profile: Profile | None) -> Self:
        """Return a decider on the same engine with `profile`, or uncalibrated if it is None.

        A profile for another version of the prompt format selects that version.
        """
        if not isinstance(profile, Profile | None):
            raise CalibrationError(
                f"with_profile takes a Profile or None, not {profile!r:.80}; "
                "read a file with Profile.load"
            )
        decider = self._create_view()
        if profile and profile.identity.format != self.identity.format:
            builder = self.prompt_builder
            if version := find_format_version(builder.format, profile.identity.format):
                decider.prompt_builder = builder.copy(version)
                decider.identity = self.identity.model_copy(update={"format": version.identity})
        decider.profile = profile and profile.check_identity(decider.identity)
        decider._is_strict = True
        return decider

    def with_hidden_states(self, exit_depths: Iterable[int] = ()) -> Self:
        """Return a decider whose results keep hidden states, if the engine returns them.

        At effort "high", they also keep the outputs after each of `exit_depths` layers.
        """
        decider, exit_depths = self._create_view(), tuple(exit_depths)
        if not self.engine.hidden_state_error:
            decider._recorded_layers = (FINAL_LAYER, *exit_depths) if exit_depths else ()
        return decider

    def _create_view(self) -> Self:
        view = copy.copy(self)
        view._is_view = True
        return view

    def cache(self) -> CacheView:
        """Return a snapshot of the embedded engine's radix tree, which a notebook renders."""
        check_owner_process(self._owner_pid)
        return CacheView(self.engine.get_cache_nodes(), create_token_decoder(self.prompt_builder))

    def close(self) -> None:
        """Cancel pending work, and free the engine's memory and connections.

        This has no effect on a `with_profile` or `partitioned` view, or in a forked child,
        because neither owns the engine.
        """
        if self._is_view or os.getpid() != self._owner_pid:
            return
        self.engine.close()
        self.worker_pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def __repr__(self) -> str:
        return f"<Decider {self.model}, {self.engine.description}>"


def _build_limited_questions(schema: type[BaseModel], max_error: MaxError) -> dict[str, Question]:
    return ErrorPolicy.from_value(max_error).check_and_apply(parse_schema_questions(schema))
