"""Write the unlabelled rows that are most worth a person's label."""

from argparse import ArgumentParser, Namespace
from contextlib import closing

from levsgl.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a table, or a log of levsgl serve")
    options.add_table_arguments(parser, questions_required=True)
    parser.add_argument("--count", type=options.parse_positive_int, default=100, metavar="N")
    parser.add_argument("--out", required=True, metavar="NEXT.csv", help="a new table to label")
    parser.add_argument(
        "--labelled",
        nargs="+",
        default=[],
        metavar="FILE",
        help="earlier files, not to be repeated",
    )
    options.add_first_level_argument(parser)
    parser.add_argument(
        "--random",
        type=float,
        default=0.5,
        metavar="FRACTION",
        help="of the rows, drawn at random to back a guarantee (default: 0.5)",
    )
    parser.add_argument(
        "--pool",
        type=options.parse_positive_int,
        metavar="N",
        help="the most rows that the model reads to select the others (default: 8 for each)",
    )
    parser.add_argument("--seed", type=int, default=0)
    options.add_save_argument(parser)
    options.add_request_arguments(parser)
    options.add_engine_arguments(parser, endpoint=True)


def run(args: Namespace) -> None:
    from levsgl.data.tasks import read_questions
    from levsgl.workflows.review import Review, ReviewSettings

    review = Review(
        options.open_table(args),
        read_questions(args.questions),
        args.column,
        args.out,
        ReviewSettings(args.count, args.random, args.pool, args.seed, args.effort, args.orders),
        args.labelled,
        args.first_level or 0,
    )
    identity = options.read_saved_identity(args)
    # The warning about uncalibrated answers would advise the labels that this command prepares.
    with closing(options.open_answerer(args, identity, suppress_warnings=True)) as answerer:
        counts = review.run(answerer, options.get_run_path(args, answerer))
    summary = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    print(
        f"Wrote {args.out} ({summary}). Fill in the column of each question, in every row, and "
        "pass all such files to levsgl calibrate --certify."
    )
