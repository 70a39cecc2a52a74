"""Show what a calibration profile holds."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="PROFILE.json")


def run(args: Namespace) -> None:
    from levsgl.calibration.profile import Profile
    from levsgl.display import terminal
    from levsgl.evaluation.calibration_notes import format_calibration_notes, format_fit_rows

    profile = Profile.load(args.file)
    identity = profile.identity
    precision = f"only in {identity.precision}" if identity.precision else "in its own precision"
    terminal.show_lines(
        [
            f"Profile {profile.id}, for {identity.model} at {identity.revision or 'any revision'}, "
            f"in the prompt format {identity.format}. It applies "
            f"{precision if profile.depends_on_precision else 'in any precision'}."
        ]
    )
    for calibrator in profile.calibrations:
        exit_text = f", exit at layer {calibrator.exit_depth}" if calibrator.exit_depth else ""
        title = f"\nEffort {calibrator.effort}, {calibrator.orders} option order(s){exit_text}"
        terminal.show_table(format_fit_rows(calibrator), title)
        terminal.show_lines(format_calibration_notes(calibrator, []))
