"""Applies the operator's `--max-error` to requests, so that clients need no `x_` keys."""

from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.profile import Profile
from levsgl.errors import CalibrationError, RequestError
from levsgl.protocol.error_policy import ErrorPolicy
from levsgl.protocol.request import Question, Request


def apply_policy(
    policy: ErrorPolicy, request: Request, calibrator: Calibrator
) -> tuple[Request, list[str]]:
    """Return `request` with the policy's limits, and the questions that no threshold can meet."""
    questions, uncertified_names = dict(request.questions), []
    for name, question in request.questions.items():
        # A fit answers a question under any id, so its limit does too.
        match = calibrator.find_match(question)
        policy_name = match.calibration.name if match and name not in policy.rates else name
        [limited_question] = policy.apply({policy_name: question}).values()
        if limited_question is question:
            continue
        if _find_shortfall(calibrator, name, limited_question):
            uncertified_names.append(name)
        else:
            questions[name] = limited_question
    return request.model_copy(update={"questions": questions}), uncertified_names


def check_policy(policy: ErrorPolicy, profile: Profile | None) -> None:
    """Raise unless `profile` certifies each named limit, and the default one for some question."""
    if not policy:
        return
    shortfalls: dict[str, list[str | None]] = {}
    for calibrator in profile.calibrations if profile else ():
        for fit in calibrator.questions.values():
            if not (rate := policy.get_rate(fit.name)):
                continue
            shortfall: str | None = f"the labels of {fit.name!r} cannot certify {rate:g}"
            if fit.question:
                question = fit.question.model_copy(update={"x_max_error": rate})
                shortfall = _find_shortfall(calibrator, fit.name, question)
            elif fit.evidence and fit.evidence.find_threshold(rate) is not None:
                shortfall = None
            shortfalls.setdefault(fit.name, []).append(shortfall)
    policy.check_names(shortfalls)
    all_shortfalls = [shortfall for entries in shortfalls.values() for shortfall in entries]
    for entries in (*(shortfalls[name] for name in policy.rates), all_shortfalls):
        if all(entries):
            reason = (
                entries[0] if entries else "run levsgl calibrate --certify, and pass --calibration"
            )
            raise CalibrationError(f"--max-error would make every answer abstain: {reason}")


def _find_shortfall(calibrator: Calibrator, name: str, question: Question) -> str | None:
    try:
        calibrator.check_guarantees(name, question)
    except RequestError as error:
        return str(error)
    return None
