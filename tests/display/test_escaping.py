from html.parser import HTMLParser

import pytest

from levsgl import Choice
from levsgl.display import terminal

UNSAFE_MARKUP = '<script>alert(1)</script>"><img src=x>[bold]\x1b[2J'


def parse_tag_names(html):
    tag_names, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, _: tag_names.add(tag)
    parser.feed(html)
    return tag_names


@pytest.fixture
def markup_result(tiny_decider):
    question = Choice(
        instructions=UNSAFE_MARKUP, criteria={UNSAFE_MARKUP: UNSAFE_MARKUP, "b": None}
    )
    return tiny_decider.system_one(UNSAFE_MARKUP, {UNSAFE_MARKUP: question})


def test_html_escapes_markup_in_results_traces_and_cache(tiny_decider, markup_result):
    with tiny_decider.pin(UNSAFE_MARKUP):
        cache_html = tiny_decider.cache()._repr_html_()
    assert "<b>pinned</b>" in cache_html
    for html in (markup_result._repr_html_(), markup_result.trace._repr_html_(), cache_html):
        assert "&lt;script&gt;" in html
        assert parse_tag_names(html).isdisjoint({"script", "img", "link"})


def test_terminal_prints_markup_literally_without_control_codes(markup_result, capsys):
    terminal.show_result(markup_result)
    terminal.show_trace(markup_result.trace)
    output = capsys.readouterr().out
    assert "[bold]" in output
    assert "\x1b" not in output
