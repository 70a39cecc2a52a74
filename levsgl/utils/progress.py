"""A progress bar on standard error, displayed only on a terminal or in a notebook."""

import sys
from collections.abc import Iterable

from tqdm import tqdm


def track_progress[T](
    items: Iterable[T], total_count: int, unit: str, initial_count: int = 0
) -> Iterable[T]:
    """Return `items` wrapped in a bar that counts `unit` from `initial_count` to `total_count`."""
    is_visible = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        items,
        total=total_count,
        initial=initial_count,
        unit=f" {unit}",
        disable=not is_visible or total_count <= initial_count,
        leave=sys.stderr.isatty(),
        smoothing=0.05,
    )


def print_progress_message(message: str) -> None:
    """Print `message` to standard error, above any active progress bar."""
    tqdm.write(message, file=sys.stderr)
