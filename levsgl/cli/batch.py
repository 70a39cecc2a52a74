"""Ask the same questions of each row of a table."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import closing

from levsgl.cli import options

PARTIAL_FAILURE_EXIT_CODE = 3


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    options.add_table_arguments(parser, questions_required=True)
    parser.add_argument(
        "--out", required=True, help="a .csv, .jsonl, .xlsx or .parquet file; run again to resume"
    )
    parser.add_argument("--overwrite", action="store_true", help="start again, replacing --out")
    parser.add_argument(
        "--retry-failed", action="store_true", help="answer only the rows of --out that failed"
    )
    parser.add_argument(
        "--probabilities", action="store_true", help="add a column for each option's probability"
    )
    parser.add_argument(
        "--reuse",
        metavar="RUN.jsonl",
        help="a saved run whose answers are not computed again (default: the user's cache)",
    )
    options.add_max_error_argument(parser)
    parser.add_argument("--concurrency", type=options.parse_positive_int, default=32, metavar="N")
    options.add_request_arguments(parser)
    options.add_engine_arguments(parser, endpoint=True)


def run(args: Namespace) -> int:
    from levsgl.data.tasks import read_questions
    from levsgl.workflows.batch import Batch

    table = options.open_table(args)
    questions = options.get_error_policy(args).check_and_apply(read_questions(args.questions))
    batch = Batch(
        table,
        questions,
        args.out,
        args.column,
        args.effort,
        args.orders,
        overwrite=args.overwrite,
        retry_failed=args.retry_failed,
        probabilities=args.probabilities,
    )
    with closing(options.open_answerer(args, batch.read_stored_identity())) as answerer:
        run_path = options.get_run_path(args, answerer)
        has_run = args.reuse or (run_path and run_path.exists())
        result = batch.run(answerer, args.concurrency, run_path if has_run else None)
    resume_message = (
        f", {result.resumed_row_count:,} of them earlier" if result.resumed_row_count else ""
    )
    failure_message = (
        f"; {result.failed_row_count:,} failed, and say why under 'error'"
        if result.failed_row_count
        else ""
    )
    summary = f"{result.row_count:,} rows in {args.out}{resume_message}"
    print(f"{summary}, at {result.rows_per_second:,.1f} a second{failure_message}", file=sys.stderr)
    return PARTIAL_FAILURE_EXIT_CODE if result.failed_row_count else 0
