"""Serve /v1/systemone."""

import signal
from argparse import ArgumentParser, Namespace
from dataclasses import replace

from levsgl.cli import options
from levsgl.cli.server_options import add_server_arguments


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument(
        "--api-key",
        action="append",
        metavar="KEY",
        help="may be repeated; or LEVSGL_API_KEY, with commas between keys",
    )
    parser.add_argument(
        "--metrics-key", metavar="KEY", help="reads all keys' /metrics, and nothing else"
    )
    parser.add_argument("--json-logs", action="store_true", help="log to standard error as JSON")
    parser.add_argument(
        "--config",
        metavar="FILE.toml",
        help="any of these options; each is also a variable, such as LEVSGL_SERVE_PORT",
    )
    add_server_arguments(parser)
    parser.add_argument(
        "--max-requests",
        type=options.parse_positive_int,
        default=256,
        metavar="N",
        help="in flight before 529 (default: 256)",
    )
    parser.add_argument(
        "--max-states", type=int, default=16, metavar="N", help="pinned for each key (default: 16)"
    )
    options.add_engine_arguments(parser)


def run(args: Namespace) -> None:
    from levsgl_server.log_format import configure_logging
    from levsgl_server.settings import build_settings

    settings = replace(
        build_settings(
            vars(args), args.host, [key.strip() for key in args.api_key or ()], args.metrics_key
        ),
        max_requests=args.max_requests,
        max_states=args.max_states,
    )
    configure_logging(args.json_logs)
    if hasattr(signal, "SIGHUP"):  # It asks for a reload, so it must not end the start-up.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    from levsgl_server.standalone import bind_socket, run_server

    with bind_socket(args.host, args.port) as listener, options.open_decider(args) as decider:
        run_server(decider, settings, listener)
