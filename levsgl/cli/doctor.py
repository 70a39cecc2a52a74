"""Check a model's or a server's template, label codes, cache and answers."""

from argparse import ArgumentParser, Namespace

from levsgl.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_engine_arguments(parser)


def run(args: Namespace) -> int:
    from levsgl.workflows.diagnostics import run_diagnostics

    with options.open_decider(args) as decider:
        print(f"{decider.model}, {decider.engine.description}")
        diagnostics = run_diagnostics(decider)
    for diagnostic in diagnostics:
        print(
            f"{'ok  ' if diagnostic.has_passed else 'FAIL'}  {diagnostic.name}: {diagnostic.detail}"
        )
        if not diagnostic.has_passed:
            print(f"      {diagnostic.remediation_hint}")
    return int(not all(diagnostic.has_passed for diagnostic in diagnostics))
