"""`levsgl.label_rows`: answers questions about each row of a table in memory."""

from contextlib import closing
from pathlib import Path
from typing import cast

from levsgl.data.answer_columns import AnswerColumns
from levsgl.data.dataframes import MemoryTable
from levsgl.data.record import InputRecord
from levsgl.data.row_states import StateExtractor
from levsgl.data.table_options import Columns
from levsgl.data.tasks import read_questions
from levsgl.errors import RequestError
from levsgl.evaluation.answerer import IdentifiedAnswerer
from levsgl.protocol.error_policy import ErrorPolicy, MaxError
from levsgl.protocol.request import Effort, Questions
from levsgl.utils.concurrency import check_concurrency, map_in_order
from levsgl.utils.progress import print_progress_message, track_progress
from levsgl.workflows.row_answerer import RowAnswerer


def label_rows[Frame](
    decider: IdentifiedAnswerer,
    rows: Frame,
    questions: str | Path | Questions,
    *,
    column: Columns = None,
    probabilities: bool = False,
    max_error: MaxError = None,
    reuse: str | Path | None = None,
    effort: Effort = "high",
    orders: int = 1,
    concurrency: int = 32,
) -> Frame:
    """Return a copy of `rows`, a dataframe or a list, with the columns that `levsgl batch` adds.

    An empty or failed row has nulls, and the reason under `error`. `probabilities` adds a column
    for each option. Answers in the saved run `reuse` are not computed again.
    """
    check_concurrency(concurrency)
    table, policy = MemoryTable(rows), ErrorPolicy.from_value(max_error)
    parsed_questions = policy.check_and_apply(read_questions(questions))
    states = StateExtractor(column, parsed_questions)
    names = table.header.names if table.header else [*{k: 0 for r in table for k in r.fields}]
    if len(table):
        states.check_columns("the table", names, table.header)
    columns = AnswerColumns(parsed_questions, names, has_all_probabilities=probabilities)
    answerer = RowAnswerer(decider, parsed_questions, effort, orders, reuse)

    def build_cells(record: InputRecord) -> list[object]:
        try:
            return columns.build_cells(answerer.answer_state(states.get_state(record)))
        except RequestError as error:
            return columns.build_error_cells(str(error))

    with closing(map_in_order(build_cells, table, concurrency)) as results:
        answer_rows = list(track_progress(results, len(table), "rows"))
    if failed_count := sum(cells[-1] is not None for cells in answer_rows):
        print_progress_message(
            f"{failed_count:,} of {len(table):,} rows have no answers; "
            f"the column {[*columns.types][-1]!r} says why"
        )
    return cast(Frame, table.append_columns(columns.types, answer_rows))
