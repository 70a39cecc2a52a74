"""Offer decisions as tools, over the Model Context Protocol's stdio transport."""

from argparse import ArgumentParser, Namespace

from levsgl.cli import options
from levsgl.errors import LevsglError


def add_arguments(parser: ArgumentParser) -> None:
    options.add_max_error_argument(parser)
    options.add_engine_arguments(parser)


def run(args: Namespace) -> None:
    import asyncio

    from levsgl_server.settings import ServerSettings

    try:
        from levsgl_server.mcp_server import serve_stdio
    except ModuleNotFoundError as error:
        raise LevsglError(f"this command needs {error.name}; install levsgl's mcp extra") from None
    settings = ServerSettings(policy=options.get_error_policy(args))
    with options.open_decider(args) as decider:
        asyncio.run(serve_stdio(decider, settings))
