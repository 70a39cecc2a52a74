"""Time an engine or any System One endpoint."""

import json
from argparse import ArgumentParser, Namespace
from contextlib import closing
from dataclasses import asdict

from levsgl.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="*", metavar="REQUESTS.jsonl", help="default: a sweep of generated requests"
    )
    parser.add_argument(
        "--requests",
        type=options.parse_positive_int,
        default=5,
        metavar="N",
        help="requests per output row (default: 5)",
    )
    parser.add_argument(
        "--questions",
        type=options.parse_positive_int,
        nargs="+",
        default=[1, 8, 32],
        metavar="N",
        help="question counts to sweep",
    )
    parser.add_argument(
        "--words",
        type=options.parse_positive_int,
        nargs="+",
        default=[100, 400],
        metavar="N",
        help="state sizes to sweep",
    )
    parser.add_argument("--concurrency", type=options.parse_positive_int, default=1, metavar="N")
    parser.add_argument("--effort", choices=("low", "high", "auto"), default="high")
    parser.add_argument("--json", action="store_true")
    options.add_engine_arguments(parser, endpoint=True)


def run(args: Namespace) -> None:
    from levsgl.display import terminal
    from levsgl.workflows import benchmark

    workloads = {path: benchmark.read_requests(path, args.requests) for path in args.files}
    with closing(options.open_answerer(args)) as answerer:
        if workloads:
            timings = [
                benchmark.measure_requests(answerer, name, requests, args.concurrency, args.effort)
                for name, requests in workloads.items()
            ]
        else:
            timings = benchmark.sweep_request_sizes(
                answerer, args.questions, args.words, args.requests, args.concurrency, args.effort
            )
    if args.json:
        print(json.dumps([asdict(timing) for timing in timings]))
    else:
        terminal.show_table(benchmark.build_timing_rows(timings))
