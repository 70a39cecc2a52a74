"""`levsgl review`: a table of the rows most worth labelling, with the model's suggestions."""

import json
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from levsgl.calibration.active_learning import select_states
from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.observation import Observation
from levsgl.calibration.question_forms import compute_canonical_key
from levsgl.data.labels import read_tasks
from levsgl.data.provenance import RANDOM_SAMPLE, SAMPLE_COLUMN, SUGGESTION_SUFFIX
from levsgl.data.reader import RecordReader
from levsgl.data.record import InputRecord
from levsgl.data.row_states import JSON_STATE_COLUMN, TEXT_STATE_COLUMN, StateExtractor
from levsgl.data.table_options import Columns
from levsgl.data.tasks import TaskItem
from levsgl.data.writer import check_table_path, write_table
from levsgl.errors import DataError, RequestError
from levsgl.evaluation.answerer import IdentifiedAnswerer
from levsgl.evaluation.collect import ObservationCollector
from levsgl.evaluation.fitted_forms import convert_to_fitted_forms
from levsgl.prompt.filters import format_as_line
from levsgl.protocol.request import Effort, Question, parse_questions
from levsgl.protocol.response import get_option_labels
from levsgl.utils.progress import print_progress_message

_POOL_FACTOR = 8
_CONCURRENCY = 16


@dataclass(frozen=True)
class ReviewSettings:
    count: int
    random_fraction: float = 0.5
    pool_size: int | None = None
    seed: int = 0
    effort: Effort = "high"
    orders: int = 1


class _Candidate(NamedTuple):
    record: InputRecord
    item: TaskItem


class Review:
    def __init__(
        self,
        table: RecordReader,
        questions: dict[str, Question],
        column: Columns,
        output_path: str | Path,
        settings: ReviewSettings,
        labelled_paths: Sequence[str | Path] = (),
        first_level: int = 0,
    ) -> None:
        """Draw the candidates, before a model is loaded."""
        check_table_path(output_path)
        if Path(output_path).exists():
            raise DataError(f"{output_path} exists, and may hold labels; choose another --out")
        if not 0 <= settings.random_fraction <= 1:
            raise DataError(f"--random must be from 0 to 1, not {settings.random_fraction}")
        self._table, self._questions, self._output_path = table, questions, output_path
        self._settings, self._states = settings, StateExtractor(column, questions)
        if table.header:
            self._states.check_columns(table.path, table.header.names, table.header)
        labelled_items = read_tasks(
            *labelled_paths, questions=questions, column=column, first_level=first_level
        )
        self._random_rows, self._pool = self._draw_candidates(labelled_items)
        if not (self._random_rows or self._pool):
            raise DataError(f"{table.path} has no further row to label for these questions")

    def _draw_candidates(
        self, labelled_items: Sequence[TaskItem]
    ) -> tuple[list[_Candidate], list[_Candidate]]:
        """Return the random rows, and a pool of distinct unlabelled states to select from."""
        settings, invalid_count = self._settings, 0
        random_count = round(settings.count * settings.random_fraction)
        pool_size = settings.pool_size or _POOL_FACTOR * (settings.count - random_count)
        rows = []
        for record in self._iter_relevant_records():
            try:
                rows.append((record.line_number, self._build_item(record).state_key))
            except RequestError:
                invalid_count += 1
        if invalid_count:
            print_progress_message(
                f"{self._table.path}: skipping {invalid_count:,} invalid or empty rows"
            )
        random.Random(f"{settings.seed} {len(labelled_items)}").shuffle(rows)
        # A state that was labelled for being uncertain can still be drawn. Otherwise the random
        # rows would be easier than the traffic.
        drawn_counts = Counter(x.state_key for x in labelled_items if not x.selected_names)
        random_keys: dict[int, str] = {}
        for line_number, key in rows:
            if drawn_counts[key]:
                drawn_counts[key] -= 1
            elif len(random_keys) < random_count:
                random_keys[line_number] = key
        used_keys = {*random_keys.values(), *(item.state_key for item in labelled_items)}
        pool_lines = {key: line_number for line_number, key in rows if key not in used_keys}
        pool_line_numbers = set(list(pool_lines.values())[:pool_size])
        groups: tuple[list[_Candidate], list[_Candidate]] = [], []
        for record in self._table:
            is_in_pool = record.line_number in pool_line_numbers
            if is_in_pool or record.line_number in random_keys:
                groups[is_in_pool].append(_Candidate(record, self._build_item(record)))
        return groups

    def _iter_relevant_records(self) -> Iterator[InputRecord]:
        """Yield the rows, without the logged requests that asked none of the questions."""
        keys = set(map(compute_canonical_key, self._questions.values()))
        for record in self._table:
            if (
                "answers" in record.fields
                and "input" not in record.fields
                and not self._table.header
            ):
                try:
                    logged_questions = parse_questions(record.fields.get("questions")).values()
                except RequestError:
                    logged_questions = self._questions.values()
                if keys.isdisjoint(map(compute_canonical_key, logged_questions)):
                    continue
            yield record

    def _build_item(self, record: InputRecord) -> TaskItem:
        targets = {name: [0.0] * len(q.options) for name, q in self._questions.items()}
        state = self._states.get_state(record)
        return TaskItem(
            self._table.path.stem, str(record.line_number), state, self._questions, targets
        )

    def run(self, answerer: IdentifiedAnswerer, run_path: Path | None) -> Counter[str]:
        """Write the table, and return its row count for each kind of sample."""
        settings, candidates = self._settings, [*self._random_rows, *self._pool]
        calibrator = answerer.get_calibrator(settings.effort, settings.orders) or Calibrator()
        collector = ObservationCollector(
            answerer, run_path, settings.effort, settings.orders, _CONCURRENCY, False
        )
        items = convert_to_fitted_forms([candidate.item for candidate in candidates], calibrator)
        answers = dict(collector.iter_valid_observations(items))
        if not answers:
            raise DataError(f"the model refused every row of {self._table.path}")
        pool = [candidate for candidate in self._pool if candidate.item.id in answers]
        random_rows = [row for row in self._random_rows if row.item.id in answers]
        is_fitted = any(map(calibrator.find_match, self._questions.values()))
        indices = select_states(
            [answers[candidate.item.id] for candidate in pool],
            settings.count - len(random_rows),
            is_fitted,
            settings.seed,
        )
        rows = [(candidate, RANDOM_SAMPLE) for candidate in random_rows]
        rows += [(pool[index], "uncertain" if is_fitted else "diverse") for index in indices]
        random.Random(settings.seed).shuffle(rows)
        cells = {RANDOM_SAMPLE: f"{RANDOM_SAMPLE} of {len(random_rows)}"}
        # Nulls, numbers and dates would come back from CSV as other values, so as another prompt.
        has_typed_states = any(
            not isinstance(value, str)
            for row, _ in rows
            if not isinstance(state := row.item.state, str)
            for value in (state.values() if isinstance(state, dict) else [state])
        )
        output_rows = [
            self._build_row(row, answers[row.item.id], cells.get(kind, kind), has_typed_states)
            for row, kind in rows
        ]
        # The columns of the input come first, even those that only some rows have.
        added_columns = list(output_rows[0])[-1 - 3 * len(self._questions) :]
        input_columns = {
            key: None for row in output_rows for key in row if key not in added_columns
        }
        columns = [*input_columns, *added_columns]
        write_table(
            self._output_path, columns, lambda: ([*map(r.get, columns)] for r in output_rows)
        )
        return Counter(kind for _, kind in rows)

    def _build_row(
        self,
        candidate: _Candidate,
        observations: Sequence[Observation],
        kind: str,
        has_typed_states: bool,
    ) -> dict[str, Any]:
        fields, state = candidate.record.fields, candidate.item.state
        if self._table.header:
            label_columns = self._states.find_label_columns(fields)
            row = {key: value for key, value in fields.items() if key not in label_columns}
            if has_typed_states:
                row[JSON_STATE_COLUMN] = json.dumps(state, ensure_ascii=False)
        else:
            # Rows of JSON have other types, and other keys, than their cells would have.
            state_column = TEXT_STATE_COLUMN if isinstance(state, str) else JSON_STATE_COLUMN
            row = {"id": fields.get("id", candidate.item.id), state_column: format_as_line(state)}
        for observation in observations:
            name = observation.name
            row[name] = None
            row[name + SUGGESTION_SUFFIX] = get_option_labels(observation.question)[
                observation.predicted_label
            ]
            row[f"{name}{SUGGESTION_SUFFIX}_probability"] = round(max(observation.probabilities), 3)
        return row | {SAMPLE_COLUMN: kind}
