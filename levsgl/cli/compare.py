"""Replay logged requests, and compare the answers with another server's."""

import os
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, closing

from levsgl.cli import options

_TERMINAL_ROW_COUNT, _PAGE_ROW_COUNT = 10, 500


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="TRAFFIC.jsonl", help="one request on each line")
    parser.add_argument(
        "--against-endpoint",
        metavar="URL",
        help="the other server (key: LEVSGL_AGAINST_KEY); default: the file's recorded responses",
    )
    parser.add_argument("--against-model", default="jev-latest", metavar="NAME")
    parser.add_argument("--json", action="store_true", help="print every figure as JSON")
    parser.add_argument("--report", metavar="PAGE.html", help="write a self-contained page")
    parser.add_argument("--differences", metavar="FILE", help="write the answers that differ")
    parser.add_argument("--concurrency", type=options.parse_positive_int, default=1, metavar="N")
    options.add_request_arguments(parser)
    options.add_engine_arguments(parser, endpoint=True)


def run(args: Namespace) -> None:
    from datetime import date

    from levsgl.data.cells import format_cell
    from levsgl.data.writer import check_table_path, write_table
    from levsgl.display import terminal
    from levsgl.display.html import render_page_html, render_table_html
    from levsgl.evaluation.agreement import DIFFERENCE_COLUMNS, format_agreement
    from levsgl.utils.files import write_atomically
    from levsgl.workflows.compare import compare_traffic, open_traffic
    from levsgl.workflows.endpoint_client import EndpointClient

    traffic = open_traffic(args.file, needs_responses=not args.against_endpoint)
    if args.differences:
        check_table_path(args.differences, "--differences")
    with ExitStack() as stack:
        other = None
        if args.against_endpoint:
            api_key = os.environ.get("LEVSGL_AGAINST_KEY")
            other = EndpointClient(args.against_endpoint, api_key, args.against_model)
            stack.callback(other.close)
        answerer = stack.enter_context(closing(options.open_answerer(args)))
        report = compare_traffic(
            traffic,
            answerer,
            other,
            effort=args.effort,
            orders=args.orders,
            concurrency=args.concurrency,
        )
    summary, difference_rows = report.to_dict(), report.get_difference_rows()
    rows, notes = format_agreement(summary)
    differences = [
        DIFFERENCE_COLUMNS,
        *([format_cell(x)[:2000] for x in row] for row in difference_rows[:_PAGE_ROW_COUNT]),
    ]
    if args.json:
        print(format_cell(summary))
    else:
        terminal.show_table(rows)
        terminal.show_lines(notes)
        if difference_rows:
            terminal.show_table(differences[: 1 + _TERMINAL_ROW_COUNT], "\nThe largest differences")
    if args.differences:
        write_table(args.differences, DIFFERENCE_COLUMNS, lambda: difference_rows)
    if args.report:
        other_name = args.against_model if other else "recorded responses"
        title = f"{answerer.identity.model} against {other_name}, {date.today()}"
        body = f"{render_table_html(rows, notes)}<h2>The largest differences</h2>"
        write_atomically(
            args.report, render_page_html(title, body + render_table_html(differences))
        )
