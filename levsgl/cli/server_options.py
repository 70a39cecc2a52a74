"""The options that `levsgl serve` and `levsgl launch` share."""

from argparse import ArgumentParser

from levsgl.cli import options


def add_server_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--open-to-network",
        action="store_true",
        help="allow a host other than loopback with no key",
    )
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a Host header to accept when there is no key",
    )
    group = parser.add_argument_group("policy")
    options.add_max_error_argument(group)
    group.add_argument(
        "--fallback",
        metavar="URL",
        help="a System One server for the questions that abstain (key: LEVSGL_FALLBACK_KEY)",
    )
    group.add_argument("--fallback-model", default="jev-latest", metavar="NAME")
    group.add_argument("--fallback-timeout", type=float, default=5.0, metavar="SECONDS")
    group.add_argument("--log", metavar="FILE.jsonl", help="record each request and its answers")
    group.add_argument(
        "--log-max-mib",
        type=options.parse_positive_int,
        default=100,
        metavar="MIB",
        help="rotate the log at this size, and keep five older files (default: 100)",
    )
