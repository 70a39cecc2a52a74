"""Builds delimited text for reader tests."""

import csv
import io


def format_csv(rows, delimiter=",", line_terminator="\n"):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator=line_terminator).writerows(rows)
    return buffer.getvalue()
