"""The same questions over every row of a file: streaming, in order, and resumable."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from levsgl.data.answer_columns import AnswerColumns
from levsgl.data.output import CsvEncoder, JsonLinesEncoder, RowEncoder, StagingEncoder
from levsgl.data.reader import JSON_SUFFIXES, RecordReader
from levsgl.data.record import InputRecord
from levsgl.data.resume_journal import BatchJob, ResumeJournal
from levsgl.data.row_states import StateExtractor
from levsgl.data.table_options import Columns, TableOptions
from levsgl.data.writer import check_table_path
from levsgl.errors import DataError, RequestError
from levsgl.evaluation.answerer import IdentifiedAnswerer, check_weights_unchanged, fetch_identity
from levsgl.models.identity import ModelIdentity
from levsgl.protocol.request import Effort, Question
from levsgl.utils.concurrency import check_concurrency, map_in_order
from levsgl.utils.files import hash_file
from levsgl.utils.progress import print_progress_message, track_progress
from levsgl.workflows.row_answerer import RowAnswerer


@dataclass(frozen=True)
class BatchResult:
    row_count: int
    resumed_row_count: int
    """The number of rows that an earlier run wrote."""
    failed_row_count: int
    """The number of rows that have an error."""
    rows_per_second: float


class Batch:
    def __init__(
        self,
        table: RecordReader,
        questions: dict[str, Question],
        output_path: str | Path,
        column: Columns = None,
        effort: Effort = "high",
        orders: int = 1,
        *,
        overwrite: bool = False,
        retry_failed: bool = False,
        probabilities: bool = False,
    ) -> None:
        """Validate the input and the output path, before a model is loaded."""
        self._table, self._questions = table, questions
        self._effort, self._orders, self._has_all_probabilities = effort, orders, probabilities
        self._states = StateExtractor(column, questions)
        self._output_path = Path(output_path)
        self._suffix = self._output_path.suffix.lower()
        check_table_path(output_path)
        is_staged = self._suffix not in (".csv", *JSON_SUFFIXES)
        self._journal = ResumeJournal(self._output_path, overwrite, retry_failed, is_staged)
        self._columns, self._row_count = self._scan_input()
        self._input_hash = hash_file(table.path)
        self._check_input()
        if not self._row_count:
            raise DataError(f"{table.path} has no rows")
        self._states.check_columns(table.path, self._columns, table.header)
        stored_record = self._journal.read_record()
        self._has_yes_probability = not stored_record or stored_record.job.has_yes_probability
        self._encoder = self._create_encoder(is_staged)

    def _scan_input(self) -> tuple[list[str], int]:
        """Return the input's columns and row count. Raise if the output cannot hold a row."""
        table, row_count = self._table, 0
        columns = dict.fromkeys(table.header.names if table.header else ())
        for row_count, record in enumerate(table, 1):
            if not table.header:
                columns.update(dict.fromkeys(record.fields))
            if self._suffix == ".xlsx":
                from levsgl.data.spreadsheet import check_xlsx_row

                check_xlsx_row(self._output_path, row_count + 1, list(record.fields.values()))
        return list(columns), row_count

    def _create_encoder(self, is_staged: bool) -> RowEncoder:
        if self._suffix in JSON_SUFFIXES:
            return JsonLinesEncoder(self._questions)
        answer_columns = AnswerColumns(
            self._questions,
            self._columns,
            has_all_probabilities=self._has_all_probabilities,
            has_yes_probability=self._has_yes_probability,
        )
        return (StagingEncoder if is_staged else CsvEncoder)(self._columns, answer_columns)

    def read_stored_identity(self) -> ModelIdentity | None:
        """Return the identity of the model that began the output, if this run resumes it."""
        record = self._journal.read_record()
        return record.job.model if record else None

    def run(
        self, answerer: IdentifiedAnswerer, concurrency: int = 32, reuse: Path | None = None
    ) -> BatchResult:
        """Write every row, marking invalid ones. An engine error stops the run, resumably.

        Answers in the saved run `reuse` are not computed again.
        """
        check_concurrency(concurrency)
        row_answerer = RowAnswerer(answerer, self._questions, self._effort, self._orders, reuse)
        start_time, encoder = time.perf_counter(), self._encoder
        job = self._build_job(answerer)
        self._check_input()
        try:
            with self._journal.open(job, encoder.read_payloads) as journal:
                resumed_row_count = journal.record.row_count
                if encoder.header and not journal.record.byte_count:
                    journal.write(encoder.header, row_count=0)
                answer_record = partial(self._answer_record, row_answerer, journal.kept_payloads)
                records = self._iter_records(resumed_row_count)
                with closing(map_in_order(answer_record, records, concurrency)) as rows:
                    for record, output_bytes in track_progress(
                        rows, self._row_count, "rows", resumed_row_count
                    ):
                        if record.error:
                            print_progress_message(
                                f"{self._table.path}, line {record.line_number}: {record.error}"
                            )
                        journal.write(output_bytes, is_failed=bool(record.error))
                # A file system may not update the modification time at once.
                self._check_input(
                    is_content_equal=journal.record.row_count == self._row_count
                    and not self._table.is_modified()
                    and hash_file(self._table.path) == self._input_hash
                )
                check_weights_unchanged(answerer, job.model)
                if isinstance(encoder, StagingEncoder):
                    journal.convert_output(partial(self._write_output, encoder))
        except OSError as error:
            raise DataError(f"cannot write {self._output_path}: {error.strerror}") from None
        row_count, elapsed_seconds = journal.record.row_count, time.perf_counter() - start_time
        return BatchResult(
            row_count,
            resumed_row_count,
            journal.record.failed_row_count,
            (row_count - resumed_row_count) / elapsed_seconds,
        )

    def _write_output(self, encoder: StagingEncoder, journal_path: Path, path: Path) -> None:
        encoder.write_output(self._table, journal_path, path, self._suffix)
        self._check_input()

    def _iter_records(self, start_index: int) -> Iterator[InputRecord]:
        for record in islice(self._table, start_index, None):
            # Checked after the read, so that no row of another version reaches the output.
            self._check_input()
            yield record

    def _check_input(self, *, is_content_equal: bool = True) -> None:
        if not is_content_equal or self._table.is_modified():
            raise DataError(
                f"{self._table.path} changed during the run; restore it and run again to resume, "
                "or pass --overwrite to start again"
            )

    def _answer_record(
        self, answerer: RowAnswerer, kept_payloads: dict[str, Any], record: InputRecord
    ) -> tuple[InputRecord, bytes]:
        encoder = self._encoder
        try:
            state = self._states.get_state(record)
            payload = kept_payloads and kept_payloads.get(encoder.hash_input(record))
            payload = payload or encoder.build_payload(state, answerer.answer_state(state))
        except RequestError as error:
            record = replace(record, error=str(error))
            payload = encoder.build_error_payload(f"line {record.line_number}: {error}")
        return record, encoder.encode_row(record, payload)

    def _build_job(self, answerer: IdentifiedAnswerer) -> BatchJob:
        profile_json = answerer.profile.model_dump_json(by_alias=True) if answerer.profile else None
        options, columns = self._table.options, self._states.columns
        is_default = options == TableOptions(options.encoding)
        return BatchJob(
            input=[self._input_hash, options.encoding, *([] if is_default else [repr(options)])],
            column=columns if len(columns) > 1 else next(iter(columns), None),
            label_columns=[] if columns else sorted(self._states.find_label_columns(self._columns)),
            questions=[
                [
                    name,
                    question.fingerprint(),
                    question.x_max_error,
                    question.x_coverage,
                    *(["x_per_option"] if question.x_per_option else []),
                ]
                for name, question in self._questions.items()
            ],
            label_codes=[
                name
                for name, question in self._questions.items()
                if answerer.has_revised_codes(question)
            ],
            model=fetch_identity(answerer),
            calibration=profile_json and hashlib.sha256(profile_json.encode()).hexdigest(),
            effort=self._effort,
            orders=self._orders,
            probabilities=self._has_all_probabilities,
            has_yes_probability=self._has_yes_probability,
        )
