import queue
import sqlite3

import pytest

import levsgl
from levsgl.utils.concurrency import map_in_order
from tests.support.data import NOUL
from tests.support.scripted import build_scripted_decider


@pytest.fixture
def decider(chat_template):
    return build_scripted_decider(chat_template)


@pytest.mark.parametrize("error_class", [OSError, SystemExit])
def test_map_yields_every_result_before_iterator_error(decider, error_class):
    def generate_states():
        yield from (f"row {i}." for i in range(50))
        raise error_class("source failed")

    prompts = []
    with pytest.raises(error_class, match="source failed"):
        for result in decider.map(generate_states(), NOUL):
            prompts.append(result.trace.prompt(result.trace.branches[0]))
    assert [f"row {i}." in prompt for i, prompt in enumerate(prompts)] == [True] * 50


def test_map_yields_results_while_source_is_blocked(decider):
    states = queue.Queue()
    results = decider.map(iter(lambda: states.get(timeout=30), None), NOUL)
    for i in range(5):
        states.put(str(i))
        assert next(results).nouls["q"].noul == 0.5
    states.put(None)
    assert list(results) == []


def test_map_reads_sqlite_cursor_on_its_own_thread(decider):
    connection = sqlite3.connect(":memory:")
    query = "SELECT 'a' UNION SELECT 'b'"

    def generate_states():
        for (text,) in connection.execute(query):
            yield text

    for states in (
        connection.execute(query),
        (text for (text,) in connection.execute(query)),
        map(str, connection.execute(query)),
        generate_states(),
    ):
        assert len(list(decider.map(states, NOUL))) == 2
    connection.close()


@pytest.mark.parametrize(
    ("state", "error_class"), [(None, levsgl.SchemaError), ("1" * 9000, levsgl.TooManyTokensError)]
)
def test_map_names_index_of_invalid_state(decider, state, error_class):
    results = decider.map(["a", "b", state, "c"], NOUL)
    assert next(results) == next(results)
    with pytest.raises(error_class, match=r"^state at index 2: "):
        next(results)


def test_map_rejects_invalid_arguments_before_reading(decider):
    with pytest.raises(levsgl.SchemaError, match=r"^questions"):
        decider.map(["a"], {})
    with pytest.raises(levsgl.RequestError, match="iterable of states"):
        decider.map(None, NOUL)


@pytest.mark.parametrize("concurrency", [0, -1, 1.5, "4", None, True])
def test_invalid_concurrency_raises(decider, colour_task_path, concurrency):
    items = levsgl.read_tasks(colour_task_path)
    for call in (
        lambda: decider.map(["a"], NOUL, concurrency=concurrency),
        lambda: map_in_order(str, [], concurrency),
        lambda: levsgl.evaluate(decider, items, concurrency=concurrency),
        lambda: levsgl.calibrate(decider, items, concurrency=concurrency),
    ):
        with pytest.raises(levsgl.RequestError, match="concurrency must be a positive integer"):
            call()
