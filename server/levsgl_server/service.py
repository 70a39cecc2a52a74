"""Answers a request under the server's policy: error limits, fallback, metrics and the log."""

import logging
import time
from functools import partial

from levsgl.calibration.profile import Profile
from levsgl.decider import Decider
from levsgl.errors import RequestError
from levsgl.program.cancellation import CancellationToken
from levsgl.protocol.request import Request, parse_body
from levsgl.protocol.response import Result
from levsgl_server.callers import Caller, create_callers
from levsgl_server.decision_log import DecisionLog, encode_decision
from levsgl_server.fallback import Fallback
from levsgl_server.metrics import ServerMetrics
from levsgl_server.policy import apply_policy, check_policy
from levsgl_server.profile_watcher import ProfileWatcher
from levsgl_server.settings import ServerSettings

_logger = logging.getLogger("levsgl.server")


class DecisionService:
    def __init__(self, decider: Decider, settings: ServerSettings) -> None:
        check_policy(settings.policy, decider.profile)
        self.metrics = ServerMetrics()
        """Of all the callers together."""
        self.callers = create_callers(decider, settings, self.metrics)
        self._policy = settings.policy
        self._fallback = Fallback(settings.fallback) if settings.fallback else None
        self._log = self._watcher = None
        if settings.log_path:
            count_drop = partial(self.metrics.count_failure, "log_line")
            self._log = DecisionLog(settings.log_path, settings.max_log_bytes, count_drop)
        if settings.profile_path:
            count_failure = partial(self.metrics.count_failure, "profile_reload")
            self._watcher = ProfileWatcher(settings.profile_path, self._set_profile, count_failure)

    def request_reload(self) -> None:
        if self._watcher:
            self._watcher.request_reload()

    async def answer(
        self, caller: Caller, body: object, request_id: str, *, has_label_mass: bool = False
    ) -> Result:
        """Return the answers to the System One request `body`."""
        # Read once, so that a reload cannot mix two profiles in one response.
        decider, start_time = caller.decider, time.perf_counter()
        run_in_worker = decider.worker_pool.run_cancellable
        request, result = await run_in_worker(
            partial(
                self._answer_locally, caller, decider, _resolve_state(caller, body), has_label_mass
            )
        )
        if self._fallback:
            result = await self._fallback.replace_abstentions(request, result)
            caller.metrics.record_fallbacks(result)
        if log := self._log:
            seconds = time.perf_counter() - start_time
            await run_in_worker(
                lambda _: log.add_line(encode_decision(request_id, request, result, seconds))
            )
        return result

    def _answer_locally(
        self,
        caller: Caller,
        decider: Decider,
        body: object,
        has_label_mass: bool,
        cancellation: CancellationToken,
    ) -> tuple[Request, Result]:
        request = limited_request = parse_body(Request, body)
        calibrator = decider.get_calibrator(request.x_effort, request.x_orders)
        uncertified_names: list[str] = []
        if self._policy:
            limited_request, uncertified_names = apply_policy(self._policy, request, calibrator)
        result = decider.answer_request(
            limited_request, cancellation, has_label_mass=has_label_mass
        )
        result = result.replace_answers(
            {
                name: result.answers[name].model_copy(update={"x_abstain": True})
                for name in uncertified_names
            }
        )
        caller.metrics.record_result(request, result, calibrator)
        return request, result

    def _set_profile(self, profile: Profile) -> None:
        if (
            current_profile := self.callers[0].decider.profile
        ) and current_profile.id == profile.id:
            return
        check_policy(self._policy, profile)
        deciders = [caller.decider.with_profile(profile) for caller in self.callers]
        for caller, decider in zip(self.callers, deciders, strict=True):
            caller.decider = decider
        _logger.info("profile %s is in force", profile.id)

    async def close(self) -> None:
        for caller in self.callers:
            caller.states.remove_all_states()
        for part in (self._watcher, self._log):
            if part:
                part.close()
        if self._fallback:
            await self._fallback.close()


def _resolve_state(caller: Caller, body: object) -> object:
    """Return `body` with the pinned state that its `x_state_id` names."""
    if not isinstance(body, dict) or (state_id := body.get("x_state_id")) is None:
        return body
    if body.get("state") is not None or not isinstance(state_id, str):
        raise RequestError("x_state_id must be a string, and cannot be sent together with state")
    pinned_state = caller.states.renew_state(state_id)
    return {"x_effort": pinned_state.effort, **body, "state": pinned_state.state}
