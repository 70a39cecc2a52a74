"""Fit a calibration profile on labelled data."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from levsgl.cli import options

_DEFAULT_CERTIFY = object()


def add_arguments(parser: ArgumentParser) -> None:
    options.add_task_arguments(parser)
    parser.add_argument("--out", required=True, metavar="PROFILE.json", help="created or updated")
    parser.add_argument(
        "--replace",
        action="store_true",
        help="replace stored fits even with fewer labels, or without their certification",
    )
    options.add_save_argument(parser)
    parser.add_argument(
        "--certify",
        type=float,
        nargs="?",
        const=_DEFAULT_CERTIFY,
        default=0.0,
        metavar="FRACTION",
        help="hold this fraction of labels out of the fit, for guarantees (0.5, or all the random "
        "rows of levsgl review)",
    )
    parser.add_argument(
        "--general-only",
        action="store_true",
        help="refit the general part, and nothing per question",
    )
    options.add_request_arguments(parser)
    options.add_engine_arguments(parser)


def run(args: Namespace) -> None:
    from levsgl.calibration.profile import Profile
    from levsgl.display import terminal
    from levsgl.workflows.calibrate import calibrate

    items = options.read_items(args)
    if args.certify is _DEFAULT_CERTIFY:
        selected_count = sum(item.selected_names == item.questions.keys() for item in items)
        args.certify = 1.0 if 3 * selected_count >= len(items) else 0.5
    # An existing profile is updated. Any other file at that path is an error, and is kept.
    existing_profile = Profile.load(args.out) if Path(args.out).exists() else None
    stored_work = options.read_saved_identity(args) or existing_profile
    with options.open_decider(args, stored_work, suppress_warnings=True) as decider:
        calibration_result = calibrate(
            # The model's default profile is only the starting point of a new file.
            decider.with_profile(None) if existing_profile and not args.calibration else decider,
            items,
            save=options.get_run_path(args, decider),
            out=args.out,
            replace=args.replace,
            certify=args.certify,
            per_question=not args.general_only,
            effort=args.effort,
            orders=args.orders,
        )
    if calibration_result.after.observations:
        terminal.show_table(calibration_result.format_rows())
    terminal.show_lines(calibration_result.notes())
    outcome = (
        f"{args.out} is unchanged"
        if calibration_result.profile == existing_profile
        else f"Wrote {args.out}"
    )
    print(f"{outcome}. Use it with --calibration {args.out}")
