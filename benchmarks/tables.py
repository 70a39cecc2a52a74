"""Time and peak memory of `levsgl batch` in each format, with constant answers for a model.

That leaves only reading, writing and the journal, to set against any model's time for a row.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import time_call
from levsgl.data.answer_columns import AnswerColumns
from levsgl.data.reader import RecordReader
from levsgl.data.writer import write_table
from levsgl.models.identity import ModelIdentity
from levsgl.protocol.request import parse_questions
from levsgl.protocol.response import Result, Usage, build_answer
from levsgl.workflows.batch import Batch
from tests.support.data import NOUL, build_nouls, generate_prose

SUFFIXES = (".csv", ".jsonl", ".xlsx", ".parquet")


class ConstantAnswerer:
    identity, profile = ModelIdentity(model="constant"), None
    result = Result(
        model="",
        usage=Usage(),
        answers={"q": build_answer(parse_questions(NOUL)["q"], [0.25, 0.75])},
    )

    def system_one(self, *_, **__):
        return self.result

    def get_calibrator(self, *_):
        return None

    def has_revised_codes(self, _):
        return False


def run_batch(path):
    output_path = path.with_stem(f"out-{path.stem}")
    Batch(RecordReader(path, "text"), parse_questions(NOUL), output_path, "text").run(
        ConstantAnswerer()
    )


def measure_file(path):
    seconds = time_call(run_batch, path)[0]
    status = Path("/proc/self/status").read_text()
    peak_mib = int(status.split("VmHWM:")[1].split()[0]) >> 10
    print(
        f"{path.name}: {seconds:.1f} s, {1e6 * seconds / int(path.stem):.0f} µs a row, "
        f"peak {peak_mib} MiB"
    )


def measure_formats(directory):
    for row_count in (10_000, 100_000):
        rows = [(index, generate_prose(20, index), 0.5 * index) for index in range(row_count)]
        for suffix in SUFFIXES:
            write_table(
                path := directory / f"{row_count}{suffix}", ["id", "text", "price"], rows.copy
            )
            subprocess.run([sys.executable, "-m", "benchmarks.tables", path], check=True)
    seconds = time_call(AnswerColumns, parse_questions(build_nouls(4000)), ["text"])[0]
    print(f"the header of 4,000 questions: {seconds:.3f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_file(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            measure_formats(Path(temporary_directory))
