"""Train a LoRA adapter with a low and a high exit, and calibrate it."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields

from levsgl.cli import options
from levsgl.errors import LevsglError
from levsgl.training.arguments import TrainingArguments


def add_arguments(parser: ArgumentParser) -> None:
    options.add_task_arguments(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="run again to resume")
    parser.add_argument("--model", metavar="NAME_OR_DIR", help="the model to start from")
    parser.add_argument("--format", metavar="NAME_OR_FILE", help="the prompt format to train in")
    parser.add_argument("--device", help="cpu or cuda")
    parser.add_argument(
        "--eval",
        nargs="+",
        metavar="TASK",
        help="refuse overlap with these, and score both exits on them",
    )
    for field_name, help_text in {
        "max_steps": "default: two passes over the data",
        "exit_depth": "default: half the layers",
        "batch_size": "default: %(default)s",
        "rank": "default: %(default)s",
        "tuning_steps": "of the second stage (default: %(default)s)",
    }.items():
        flag, default_value = (
            f"--{field_name.replace('_', '-')}",
            getattr(TrainingArguments, field_name),
        )
        parser.add_argument(
            flag,
            type=options.parse_positive_int,
            default=default_value,
            metavar="N",
            help=help_text,
        )
    parser.add_argument("--learning-rate", type=float, default=TrainingArguments.learning_rate)
    parser.add_argument(
        "--held-out",
        type=float,
        default=TrainingArguments.held_out,
        metavar="FRACTION",
        help="kept for calibration",
    )
    parser.add_argument("--text", metavar="FILE", help="plain text, to retain language ability")
    parser.add_argument("--costs", metavar="COSTS.json", help="add a second stage for these costs")
    parser.add_argument(
        "--replace",
        action="store_true",
        help="train further although that invalidates fits added to DIR/calibration.json",
    )


def run(args: Namespace) -> None:
    from levsgl.display import terminal
    from levsgl.evaluation.evaluate import evaluate
    from levsgl.loading import load

    items = options.read_items(args)
    evaluation_items = options.read_task_files(args, args.eval or ())
    try:
        from levsgl.program.exits import EFFORTS
        from levsgl.workflows.train import train
    except ModuleNotFoundError as error:
        raise LevsglError(f"training needs {error.name}; install levsgl's train extra") from None
    training_arguments = TrainingArguments(
        **{field.name: getattr(args, field.name) for field in fields(TrainingArguments)}
    )
    training_result = train(
        items,
        args.out,
        training_arguments,
        model=args.model,
        evaluation=evaluation_items,
        prompt_format=args.format,
        device=args.device,
        replace=args.replace,
    )
    for effort, calibration_result in training_result.calibration.items():
        terminal.show_table(calibration_result.format_rows(), f"{effort} effort")
    for line in training_result.notes:
        print(line)
    if evaluation_items:
        with load(args.out, device=args.device) as decider:
            for effort in EFFORTS:
                report = evaluate(decider, evaluation_items, effort=effort)
                terminal.show_table(
                    report.format_rows(), f"{effort} effort, on the evaluation files"
                )
    print(f"Wrote {args.out}. Use it with --model {args.out}")
