"""Answer one request."""

from argparse import ArgumentParser, Namespace

from levsgl.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "request", metavar="REQUEST.json", help="{state, questions}; - for standard input"
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print the wire response")
    output.add_argument("--trace", action="store_true", help="also show the request's prefix tree")
    parser.add_argument("--effort", choices=("low", "high", "auto"))
    parser.add_argument("--orders", type=int, choices=(1, 2), help="option orders to average")
    options.add_engine_arguments(parser)


def run(args: Namespace) -> None:
    from levsgl.display import terminal
    from levsgl.protocol.request import Request, parse_body
    from levsgl.utils.files import read_json

    body = read_json(args.request)
    parse_body(Request, body)  # Reject an invalid request before the model loads.
    body |= {f"x_{key}": vars(args)[key] for key in ("effort", "orders") if vars(args)[key]}
    with options.open_decider(args) as decider:
        result = decider.respond(body)
    if args.json:
        print(result.model_dump_json())
        return
    terminal.show_result(result)
    if args.trace:
        terminal.show_trace(result.trace)
