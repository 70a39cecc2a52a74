"""Seeded samples of the labelled tasks."""

import levsgl
from benchmarks.common import SHARED_DIRECTORY
from levsgl.data.tasks import sample_items

EVALUATION_ITEM_COUNTS = dict.fromkeys(
    ["ag-news", "trec", "clinc-domain", "sms-spam", "boolq", "paws", "sst5", "stsb"], 30
)
# These many leading items of a file were used to select a prompt format.
_DEVELOPMENT_ITEM_COUNTS = {"clinc-domain": 60, "clinc150": 60}


def read_items(item_counts):
    """Return a sample of each task, given its item count by task name."""
    items = []
    for name, item_count in item_counts.items():
        task_items = levsgl.read_tasks(SHARED_DIRECTORY / "data" / f"{name}.jsonl")
        items += sample_items(task_items[_DEVELOPMENT_ITEM_COUNTS.get(name, 0) :], item_count)
    return items
