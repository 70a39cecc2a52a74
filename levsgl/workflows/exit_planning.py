"""Decides which layers a calibration reads, and which depth its exit has."""

from collections.abc import Sequence
from dataclasses import dataclass

from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.exit_fitting import get_candidate_depths, select_exit_depth
from levsgl.calibration.fitting import select_training_sets
from levsgl.calibration.head_fitting import MIN_HEAD_STATE_COUNT
from levsgl.calibration.observation import Observation, count_states
from levsgl.calibration.per_question import MIN_STATE_COUNT
from levsgl.calibration.profile import Profile
from levsgl.decider import Decider
from levsgl.errors import CalibrationError
from levsgl.program.exits import check_effort_support, fetch_exit_probe
from levsgl.protocol.request import Effort
from levsgl.utils.array_encoding import encode_array


@dataclass(frozen=True)
class ExitPlanner:
    decider: Decider
    depths: tuple[int, ...]
    """The candidates. Empty if the effort reads only its own last layer."""

    def set_exit(
        self,
        calibrator: Calibrator,
        observations: Sequence[Observation],
        certify: float,
        depth: int | None,
    ) -> Calibrator:
        """Return `calibrator` with its exit at `depth`, or else at the best of the candidates."""
        if not self.depths:
            return calibrator
        training_sets = [
            rows
            for rows in select_training_sets(observations, certify).values()
            if count_states(rows) >= MIN_STATE_COUNT
        ]
        if not depth and len(self.depths) > 1 and training_sets:
            layer_count = self.decider.engine.layer_count or max(self.depths)
            depth = select_exit_depth(training_sets, {x: x / layer_count for x in self.depths})
        depth = depth or self.depths[0]
        if depth not in self.depths:
            raise CalibrationError(
                f"the profile's other fits exit after {depth} layers, and this model's exit is "
                f"after {self.depths[0]}; calibrate into a new file"
            )
        probe = encode_array(fetch_exit_probe(self.decider, depth))
        return calibrator.model_copy(update={"exit_depth": depth, "exit_probe": probe})


def create_exit_planner(
    decider: Decider, effort: Effort, stored_depth: int | None, per_question: bool
) -> ExitPlanner:
    """Raise `LevsglError` if `decider` cannot calibrate `effort`, before any model work."""
    engine = decider.engine
    check_effort_support(engine, effort)
    if effort == "high" or (effort == "low" and engine.trained_exit_depth):
        return ExitPlanner(decider, ())
    if not per_question:
        raise CalibrationError(
            f"effort {effort!r} has only per-question fits here; omit --general-only"
        )
    if engine.hidden_state_error:
        raise CalibrationError(f"effort {effort!r} needs heads, but {engine.hidden_state_error}")
    if engine.layer_count and not engine.trained_exit_depth:
        depths = {*get_candidate_depths(engine.layer_count), stored_depth}
        return ExitPlanner(decider, tuple(sorted(filter(None, depths))))
    if not (depth := engine.trained_exit_depth or engine.served_exit_depth or stored_depth):
        raise CalibrationError(
            "cannot read the depth of the model at low_url; run levsgl calibrate on a machine "
            "that has its directory at the same path"
        )
    return ExitPlanner(decider, (depth,))


def get_stored_calibrator(profile: Profile, effort: Effort, orders: int) -> Calibrator:
    """Return the calibrator to update. A new one for "auto" has the general part of "high"."""
    if calibrator := profile.find_calibrator(effort, orders):
        return calibrator
    source = profile.find_calibrator("high", orders) if effort == "auto" else None
    general = source.general if source else {}
    return Calibrator.model_validate({"effort": effort, "orders": orders, "general": general})


def drop_unusable_exit_fits(calibrator: Calibrator) -> tuple[Calibrator, list[str]]:
    """Return `calibrator` without the fits that an untrained exit cannot answer, and notes."""
    if not calibrator.requires_fit:
        return calibrator, []
    fits, notes = {}, []
    for fingerprint, fit in calibrator.questions.items():
        if fit.unlabelled_indices:
            reason = f"{len(fit.unlabelled_indices)} of its options have no label"
        elif fit.label_count < MIN_HEAD_STATE_COUNT:
            reason = f"a head takes {MIN_HEAD_STATE_COUNT} labelled states"
        elif not fit.head:
            reason = f"no head is clearly useful at layer {calibrator.exit_depth}"
        else:
            fits[fingerprint] = fit
            continue
        notes.append(f"No new low-effort fit for {fit.name}: {reason}; add labels.")
    return calibrator.model_copy(update={"questions": fits}), notes
