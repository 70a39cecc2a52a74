"""Bars, trees and tables for the command line. Markup and control codes in text are disabled."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from levsgl.display.prefix_tree import PrefixTreeNode, build_prefix_tree
from levsgl.display.summary import (
    format_answer,
    format_calibration,
    format_footer,
    format_wave_summary,
    iter_bars,
    truncate_text,
)
from levsgl.protocol.response import Result
from levsgl.protocol.trace import Trace

_BAR_WIDTH = 24


def _create_console() -> Console:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    return console


def show_result(result: Result) -> None:
    """Print a bar chart of each answer in `result`."""
    console = _create_console()
    rows = {
        name: [(truncate_text(text, 36), probability) for text, probability in iter_bars(answer)]
        for name, answer in result.answers.items()
    }
    label_width = max(len(text) for answer_bars in rows.values() for text, _ in answer_bars)
    for name, answer in result.answers.items():
        console.print(
            Text.assemble(
                (truncate_text(name, 60), "bold"),
                f": {truncate_text(format_answer(answer), 100)} ",
                (format_calibration(answer), "dim"),
            )
        )
        for text, probability in rows[name]:
            filled_width = round(probability * _BAR_WIDTH)
            bar = ("█" * filled_width, "cyan"), ("·" * (_BAR_WIDTH - filled_width), "dim")
            console.print(Text.assemble(f"  {text:<{label_width}} ", *bar, f" {probability:.3f}"))
    console.print(Text(truncate_text(format_footer(result), 300), "dim"))


def show_trace(trace: Trace) -> None:
    """Print the prefix tree of each wave in `trace`, with the top 3 options of each branch."""

    def add_subtree(parent: Tree, node: PrefixTreeNode) -> None:
        text = Text(node.format_token_counts(), "yellow" if node.computed_token_count else "green")
        if branch := node.branch:
            text = Text.assemble((truncate_text(branch.name, 40), "bold"), "  ", text)
        text.append(f"\n{truncate_text(trace.decode(node.tokens), 110)}", "dim")
        if branch:
            for i in sorted(range(len(branch.raw)), key=lambda i: -branch.calibrated[i])[:3]:
                option = f"{branch.codes[i]!r} {truncate_text(branch.options[i], 30)}"
                text.append(
                    f"\n{option}: raw {branch.raw[i]:.3f}, calibrated {branch.calibrated[i]:.3f}",
                    "default",
                )
        subtree = parent.add(text)
        for child in node.children:
            add_subtree(subtree, child)

    for wave_number, wave in enumerate(trace.waves, 1):
        tree = Tree(Text(format_wave_summary(wave_number, wave), "bold"))
        for node in build_prefix_tree(wave):
            add_subtree(tree, node)
        _create_console().print(tree)


def show_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(truncate_text(line, len(line)))


def show_table(rows: Sequence[Sequence[str]], title: str | None = None) -> None:
    """Print `rows` as a table under `title`. The first row is the header."""
    table = Table(
        title=title,
        title_justify="left",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for column_index, header in enumerate(rows[0]):
        table.add_column(header, justify="right" if column_index else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*(Text(truncate_text(cell, 48)) for cell in row))
    _create_console().print(table)
