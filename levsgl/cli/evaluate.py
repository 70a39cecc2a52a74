"""Measure accuracy and calibration on labelled data."""

from argparse import ArgumentParser, Namespace
from contextlib import closing
from dataclasses import asdict

from levsgl.cli import options

_MAX_MATRIX_OPTION_COUNT = 10


def add_arguments(parser: ArgumentParser) -> None:
    options.add_task_arguments(parser)
    options.add_save_argument(parser)
    parser.add_argument(
        "--probes", action="store_true", help="also reverse options and negate Nouls"
    )
    parser.add_argument(
        "--against", metavar="RUN.jsonl", help="compare with a saved run, item by item"
    )
    parser.add_argument(
        "--report", metavar="PAGE.html", help="write a self-contained page with plots"
    )
    parser.add_argument(
        "--errors", metavar="FILE", help="write the misclassified rows, the most confident first"
    )
    options.add_max_error_argument(parser)
    parser.add_argument("--json", action="store_true", help="print every figure as JSON")
    parser.add_argument("--concurrency", type=options.parse_positive_int, default=1, metavar="N")
    options.add_request_arguments(parser)
    options.add_engine_arguments(parser, endpoint=True)


def run(args: Namespace) -> None:
    import orjson

    from levsgl.data.writer import check_table_path
    from levsgl.display import terminal
    from levsgl.evaluation.error_file import write_errors
    from levsgl.evaluation.evaluate import evaluate
    from levsgl.evaluation.runs import read_run
    from levsgl.utils.files import write_atomically

    items, policy = options.read_items(args), options.get_error_policy(args)
    if args.errors:
        check_table_path(args.errors, "--errors")
    if args.against:
        read_run(args.against)
    if args.report:
        from levsgl.display.page import render_report_page
    with closing(options.open_answerer(args, options.read_saved_identity(args))) as answerer:
        report = evaluate(
            answerer,
            items,
            save=options.get_run_path(args, answerer),
            probes=args.probes,
            effort=args.effort,
            orders=args.orders,
            concurrency=args.concurrency,
            max_error=policy,
        )
    comparison = report.compare(args.against) if args.against else None
    if args.json:
        print(
            orjson.dumps(
                report.to_dict() | ({"against": asdict(comparison)} if comparison else {})
            ).decode()
        )
    else:
        terminal.show_table(report.format_rows())
        for name, matrix in report.confusion_matrices.items():
            terminal.show_table(matrix.format_rows(_MAX_MATRIX_OPTION_COUNT), f"\n{name}")
        terminal.show_lines(report.notes() + ([comparison.format_summary()] if comparison else []))
    if args.errors:
        write_errors(args.errors, items, report)
    if args.report:
        write_atomically(args.report, render_report_page(report, comparison))
