"""Reads labelled items from task files, tables and dataframes."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from levsgl.data.cells import format_cell
from levsgl.data.label_parsing import is_level_number, parse_boolean, parse_target
from levsgl.data.provenance import (
    RANDOM_SAMPLE_PATTERN,
    REVIEWED_SUFFIX,
    SAMPLE_COLUMN,
    find_model_labelled_names,
)
from levsgl.data.reader import RecordReader, Table
from levsgl.data.record import InputRecord, get_key_index, normalize_name
from levsgl.data.row_states import StateExtractor, describe_missing_labels
from levsgl.data.table_options import Columns, TableKeywords, TableOptions
from levsgl.data.tasks import TaskItem, read_questions
from levsgl.errors import DataError, RequestError
from levsgl.protocol.request import Question, Questions, parse_questions
from levsgl.protocol.schema_conversion import NONE_OPTION
from levsgl.utils.progress import print_progress_message

_MAX_NOTICE_COUNT = 10


def read_tasks(
    *sources: Any,
    questions: str | Path | Questions | None = None,
    column: Columns = None,
    first_level: int | None = None,
    **table_keywords: Unpack[TableKeywords],
) -> list[TaskItem]:
    """Return the labelled items of `sources`: paths, dataframes or lists of rows.

    A table requires `questions`, and has one label column per question name. `column` names the
    field or fields that hold the state; by default it is the row without its labels.
    `first_level` is the number of a Score's lowest level in the labels: 0 or 1.
    """
    if first_level not in (None, 0, 1):
        raise DataError(f"first_level must be 0 or 1, not {first_level!r}")
    shared_questions = read_questions(questions) if questions is not None else None
    options, items = TableOptions(**table_keywords), []
    paths = [Path(x) if isinstance(x, str | os.PathLike) else None for x in sources]
    stems = [_remove_suffixes(path).name if path else "rows" for path in paths]
    for number, (source, path, stem) in enumerate(zip(sources, paths, stems, strict=True), 1):
        table: Table
        if path:
            table, task = RecordReader(path, column, options), str(_remove_suffixes(path))
        else:
            from levsgl.data.dataframes import MemoryTable  # Its library is slow to import.

            table, task = MemoryTable(source), f"rows {number}"
        task = stem if stems.count(stem) == 1 else task
        reader = _ItemReader(
            str(source) if path else task, task, shared_questions, column, first_level
        )
        items += reader.read_items(table, "line" if path else "row")
    return items


def _remove_suffixes(path: Path) -> Path:
    return (path.with_suffix("") if path.suffix.lower() == ".gz" else path).with_suffix("")


class _ItemReader:
    """Reads one table."""

    def __init__(
        self,
        source: str,
        task: str,
        questions: dict[str, Question] | None,
        column: Columns,
        first_level: int | None,
    ) -> None:
        self._source, self._task, self._questions = source, task, questions
        self._states, self._first_level = StateExtractor(column, questions or ()), first_level
        self._keys: dict[str, None] = {}
        self._found_names: set[str] = set()
        self._model_labelled_counts, self._reviewed_counts = Counter[str](), Counter[str]()
        self._skipped_counts = Counter[str]()
        """For each question, the random rows of `levsgl review` that have no label."""
        self._random_row_counts = Counter[int]()
        """By the size of their sample."""
        self._ambiguous_counts = Counter[str]()
        """Empty labels that may have meant `NONE_OPTION`."""
        self._lowest_levels: dict[str, int] = {}
        """For each Score whose labels a person wrote as numbers in a column."""

    def read_items(self, table: Table, row_unit: str) -> list[TaskItem]:
        source, items = self._source, []
        if table.header:
            if self._questions is None and "questions" not in table.header.names:
                raise DataError(f"{source} is a table, so it needs --questions")
            self._states.check_columns(source, table.header.names, table.header)
        for record in table:
            try:
                if item := self._parse_item(record):
                    items.append(item)
            except RequestError as error:
                raise DataError(f"{source}, {row_unit} {record.line_number}: {error}") from None
        other_keys = self._keys.keys() - self._states.find_label_columns(self._keys)
        missing_names = [name for name in self._questions or () if name not in self._found_names]
        notices = [
            describe_missing_labels(x, other_keys) for x in missing_names[:_MAX_NOTICE_COUNT]
        ]
        if not items:
            names = ", ".join(map(repr, self._questions or ()))[:300]
            details = "".join(f"; {notice}" for notice in notices if notice.endswith("?"))
            raise DataError(f"{source} has no labels{names and f' under {names}'}{details}")
        notices += [
            f"{count:,} empty labels of {name!r} are skipped; did you mean {NONE_OPTION!r}?"
            for name, count in (+self._ambiguous_counts).items()
        ]
        for notice in notices:
            print_progress_message(f"{source}: {notice}")
        for name, level in self._lowest_levels.items():
            if level and self._first_level is None:
                raise DataError(
                    f"{source}: no label of {name!r} is 0, so its levels may count from 0 or from "
                    "1; pass --first-level 0 or 1 (first_level=), or write the levels' texts"
                )
        return self._mark_incomplete_samples(self._apply_reviews(items))

    def _parse_item(self, record: InputRecord) -> TaskItem | None:
        """Return None if `record` has no label. A failed row of `levsgl batch` has none."""
        fields = record.fields
        if record.error:
            raise RequestError(record.error)
        if fields.get("labels") == {} and "error" in fields:
            return None
        wire_questions, inline_labels = _split_inline_labels(fields.get("questions"))
        questions = self._questions or parse_questions(wire_questions)
        is_task_row = isinstance(fields.get("labels"), dict) or bool(inline_labels)
        labels = fields
        if is_task_row:
            labels = inline_labels | (
                fields["labels"] if isinstance(fields.get("labels"), dict) else {}
            )
        index = get_key_index(tuple(labels))
        label_keys = {name: key for name in questions if (key := index.find_key(name))}
        self._keys.update(dict.fromkeys(labels))
        self._found_names.update(label_keys)
        if is_task_row and not self._questions and (keys := labels.keys() - label_keys.values()):
            raise RequestError(f"there is a label for {min(keys)!r}, but no such question")
        model_labelled_names = find_model_labelled_names(fields, label_keys)
        sample_key = get_key_index(tuple(fields)).find_key(SAMPLE_COLUMN)
        random_match = sample_key and RANDOM_SAMPLE_PATTERN.fullmatch(
            normalize_name(format_cell(fields[sample_key]))
        )
        # In the decision log, a fallback labels only the questions that abstained.
        is_fallback_row = "latency_ms" in fields and bool(model_labelled_names)
        is_selected = bool(sample_key and not random_match) or is_fallback_row
        targets = {}
        for name, key in label_keys.items():
            # `levsgl batch` counts levels from 0.
            first_level = 0 if name in model_labelled_names else self._first_level or 0
            if not (target := parse_target(name, questions[name], labels[key], first_level)):
                self._ambiguous_counts[name] += NONE_OPTION in questions[name].options
                continue
            targets[name] = target
            is_from_person = not (is_task_row or sample_key or name in model_labelled_names)
            if is_from_person and is_level_number(questions[name], labels[key]):
                level = target.index(1.0)
                self._lowest_levels[name] = min(level, self._lowest_levels.get(name, level))
        self._count_reviews(fields, model_labelled_names)
        if random_match:
            self._random_row_counts[int(random_match[1] or 1)] += 1
            self._skipped_counts.update(label_keys.keys() - targets.keys())
        if not targets:
            return None
        return TaskItem(
            self._task,
            format_cell(fields.get("id", record.line_number)),
            self._states.get_state(record),
            {name: questions[name] for name in targets},
            targets,
            frozenset(model_labelled_names & targets.keys()),
            frozenset(targets if is_selected else ()),
        )

    def _mark_incomplete_samples(self, items: list[TaskItem]) -> list[TaskItem]:
        """People skip the rows that are hard, so the rest of a sample is no longer random."""
        deleted_count = sum(-count % size for size, count in self._random_row_counts.items())
        missing_counts = {
            name: self._skipped_counts[name] + deleted_count
            for item in items
            for name in item.questions
        }
        names = {name for name, count in missing_counts.items() if count}
        for name in sorted(names):
            print_progress_message(
                f"{self._source}: {missing_counts[name]:,} random rows have no label for "
                f"{name!r}, or were deleted. So this file backs no guarantee for it"
            )
        return [
            replace(item, selected_names=item.selected_names | (names & item.questions.keys()))
            for item in items
        ]

    def _count_reviews(self, fields: Mapping[str, Any], names: Iterable[str]) -> None:
        """Count a row's model-written labels, even if they have been cleared."""
        index = get_key_index(tuple(fields))
        for name in names:
            self._model_labelled_counts[name] += 1
            key = index.find_key(name + REVIEWED_SUFFIX)
            if key and (text := format_cell(fields[key]).strip()):
                if (is_reviewed := parse_boolean(text)) is None:
                    raise RequestError(f"{key!r} must be yes, no or empty, not {text[:60]!r}")
                self._reviewed_counts[name] += is_reviewed

    def _apply_reviews(self, items: list[TaskItem]) -> list[TaskItem]:
        """Return `items`, with each question that is reviewed in every row labelled by a person.

        People review the rows that look wrong, so a partial review is not a random sample.
        """
        unreviewed_counts = self._model_labelled_counts - self._reviewed_counts
        if unreviewed_counts:
            name, count = unreviewed_counts.most_common(1)[0]
            print_progress_message(
                f"{self._source}: a model wrote the labels of {name!r}. They count as a person's "
                f"once every row has yes under {name + REVIEWED_SUFFIX!r}; {count:,} of "
                f"{self._model_labelled_counts[name]:,} do not"
            )
        if not (reviewed_names := self._reviewed_counts.keys() - unreviewed_counts.keys()):
            return items
        return [
            replace(item, model_labelled_names=item.model_labelled_names - reviewed_names)
            for item in items
        ]


def _split_inline_labels(questions: object) -> tuple[object, dict[str, Any]]:
    """Return `questions` without their `label` keys, and those labels by question name."""
    if not isinstance(questions, dict):
        return questions, {}
    labels = {n: q["label"] for n, q in questions.items() if isinstance(q, dict) and "label" in q}
    bare_questions = {
        name: {key: value for key, value in questions[name].items() if key != "label"}
        for name in labels
    }
    return questions | bare_questions, labels
