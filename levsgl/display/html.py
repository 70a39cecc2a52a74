"""Self-contained HTML for notebooks: no script, no network, and all text escaped."""

from collections import defaultdict
from collections.abc import Sequence
from html import escape
from pathlib import Path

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
from levsgl.protocol.trace import Branch, CacheView, Trace

_MAX_CACHE_NODE_COUNT = 400
_PAGE_CSS = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 940px; margin: 32px auto; padding: 0 16px; }
h1 { font-size: 22px; } h2 { font-size: 16px; margin-top: 28px; }
img { width: 49%; min-width: 320px; border-radius: 6px; }
"""


def render_page_html(title: str, body_html: str) -> str:
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>'
        f"<style>{_PAGE_CSS}</style><h1>{escape(title)}</h1>{body_html}</html>"
    )


def _wrap_with_style(body: str) -> str:
    style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    # The two ignore classes stop a notebook from typesetting "$5 or $6" as mathematics.
    return f'<style>{style}</style><div class="lv tex2jax_ignore mathjax_ignore">{body}</div>'


def _render_bar(probability: float) -> str:
    return f'<span class="bar"><i style="width:{100 * probability:.1f}%"></i></span>'


def render_result_html(result: Result) -> str:
    """Return a bar chart of each answer in `result`."""
    fragments = []
    for name, answer in result.answers.items():
        rows = "".join(
            f"<span>{escape(text)}</span>{_render_bar(probability)}<span>{probability:.3f}</span>"
            for text, probability in iter_bars(answer)
        )
        title = f"<b>{escape(name)}</b>: {escape(format_answer(answer))}"
        title += f" <small>{format_calibration(answer)}</small>"
        fragments.append(f'<div class="answer">{title}<div class="bars">{rows}</div></div>')
    footer = f"<small>{escape(format_footer(result))}</small>"
    return _wrap_with_style(f'<div class="scroll">{"".join(fragments)}</div>{footer}')


def render_trace_html(trace: Trace) -> str:
    """Return the prefix tree of each wave in `trace`."""
    fragments = []
    for wave_number, wave in enumerate(trace.waves, 1):
        fragments.append(f'<div class="wave">{format_wave_summary(wave_number, wave)}</div>')
        fragments += (_render_subtree(trace, node) for node in build_prefix_tree(wave))
    legend = (
        "Amber was computed, green came from the cache. A prompt is the text along its path; "
        "click a box for all of it."
    )
    return _wrap_with_style(
        f'<div class="scroll">{"".join(fragments)}</div><small>{legend}</small>'
    )


def _render_subtree(trace: Trace, node: PrefixTreeNode) -> str:
    text, branch = trace.decode(node.tokens), node.branch
    title = f"<b>{escape(branch.name)}</b>" if branch else "<b>shared</b>"
    token_counts = f"<small>{node.format_token_counts()}</small>"
    summary = f"{_render_prediction(branch)}{title} {token_counts}{_render_preview(text)}"
    body = f"<pre>{escape(text)}</pre>{_render_option_table(branch) if branch else ''}"
    css_class = "node computed" if node.computed_token_count else "node"
    node_html = f'<details class="{css_class}"><summary>{summary}</summary>{body}</details>'
    return _wrap_subtree(node_html, [_render_subtree(trace, child) for child in node.children])


def _render_preview(text: str) -> str:
    return f"<code>{escape(truncate_text(text, 112))}</code>"


def _wrap_subtree(node_html: str, children: list[str]) -> str:
    return f'<div class="subtree">{node_html}<div class="children">{"".join(children)}</div></div>'


def _render_prediction(branch: Branch | None) -> str:
    if not branch or not branch.calibrated:
        return ""
    probability, option = max(zip(branch.calibrated, branch.options, strict=True))
    label = escape(truncate_text(option, 40))
    return f'<span class="prediction">{label}{_render_bar(probability)}{probability:.2f}</span>'


def _render_option_table(branch: Branch) -> str:
    columns = zip(branch.options, branch.codes, branch.raw, branch.calibrated, strict=True)
    rows = [
        [option, repr(code), f"{raw_probability:.3f}", f"{probability:.3f}"]
        for option, code, raw_probability, probability in columns
    ]
    return _render_table([["option", "code", "raw", "calibrated"], *rows]) if rows else ""


def render_cache_html(view: CacheView) -> str:
    """Return the first 400 nodes and all pinned nodes of `view` as a tree."""
    # Parents precede children, so any prefix of the list is a tree. Pinned nodes are always shown.
    visible_indices = [
        i for i, node in enumerate(view.nodes) if i < _MAX_CACHE_NODE_COUNT or node.is_pinned
    ]
    subtrees_by_parent: dict[int | None, list[str]] = defaultdict(list)
    for index in reversed(visible_indices):
        node = view.nodes[index]
        label = f"{'<b>pinned</b> ' * node.is_pinned}<small>{len(node.tokens):,} tokens</small>"
        text = _render_preview(view.decode(node.tokens))
        node_html = f'<div class="node{" pinned" * node.is_pinned}">{label}{text}</div>'
        subtrees_by_parent[node.parent].append(
            _wrap_subtree(node_html, subtrees_by_parent.pop(index, []))
        )
    title = f"{view.tokens:,} tokens cached in {len(view.nodes):,} nodes"
    if len(visible_indices) < len(view.nodes):
        title += f", {len(visible_indices):,} of them shown"
    tree_html = "".join(subtrees_by_parent[None])
    return _wrap_with_style(f'<div class="wave">{title}</div><div class="scroll">{tree_html}</div>')


def render_table_html(rows: Sequence[Sequence[str]], notes: Sequence[str] = ()) -> str:
    """Return `rows` as a table, followed by `notes`. The first row is the header."""
    return _wrap_with_style(_render_table(rows)) + "".join(f"<p>{escape(x)}</p>" for x in notes)


def _render_table(rows: Sequence[Sequence[str]]) -> str:
    header_html = "".join(f"<th>{escape(cell)}</th>" for cell in rows[0])
    body = "".join(
        f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in rows[1:]
    )
    return f"<table><tr>{header_html}</tr>{body}</table>"
