"""An order-preserving concurrent map over a thread pool."""

import contextvars
import gc
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from numbers import Integral
from queue import SimpleQueue
from types import CellType, GeneratorType
from typing import Any

from levsgl.errors import RequestError


def check_concurrency(concurrency: object) -> None:
    """Raise `RequestError` unless `concurrency` is a positive integer."""
    if isinstance(concurrency, bool) or not isinstance(concurrency, Integral) or concurrency < 1:
        raise RequestError(f"concurrency must be a positive integer, not {concurrency!r:.40}")


def map_in_order[Input, Output](
    function: Callable[[Input], Output],
    items: Iterable[Input],
    concurrency: int,
    on_cancel: Callable[[], None] = lambda: None,
) -> Generator[Output, None, None]:
    """Yield `function(item)` in input order, with up to `concurrency` calls running.

    At most `2 * concurrency` items are read ahead, on a reader thread if `items` may block. An
    error from `items` is raised after the results of the items before it. `on_cancel` is called
    if iteration ends early, so that the caller can interrupt the running calls.
    """
    return map_with_index(lambda _, item: function(item), items, concurrency, on_cancel)


def map_with_index[Input, Output](
    function: Callable[[int, Input], Output],
    items: Iterable[Input],
    concurrency: int,
    on_cancel: Callable[[], None],
) -> Generator[Output, None, None]:
    """Return `map_in_order` for a `function` that takes each item's index and the item."""
    check_concurrency(concurrency)
    is_read_inline = isinstance(items, Sequence) or _uses_sqlite(items)
    read_ahead = _read_ahead_inline if is_read_inline else _read_ahead_in_thread

    def submit_items(executor: ThreadPoolExecutor) -> Iterator[Future[Output]]:
        try:
            for index, item in enumerate(items):
                yield executor.submit(function, index, item)
        except Exception as error:
            yield _create_failed_future(error)

    def yield_results() -> Generator[Output, None, None]:
        executor = ThreadPoolExecutor(concurrency, thread_name_prefix="levsgl-map")
        is_complete = False
        try:
            with closing(read_ahead(submit_items(executor), 2 * concurrency)) as futures:
                for future in futures:
                    yield future.result()
            is_complete = True
        finally:
            executor.shutdown(wait=False, cancel_futures=True)
            if not is_complete:
                on_cancel()

    return yield_results()


def _read_ahead_inline[T](
    futures: Iterator[Future[T]], max_count: int
) -> Generator[Future[T], None, None]:
    pending_futures: deque[Future[T]] = deque()
    for future in futures:
        pending_futures.append(future)
        while pending_futures and (len(pending_futures) >= max_count or pending_futures[0].done()):
            yield pending_futures.popleft()
    yield from pending_futures


def _read_ahead_in_thread[T](
    futures: Iterator[Future[T]], max_count: int
) -> Generator[Future[T], None, None]:
    queue: SimpleQueue[Future[T] | None] = SimpleQueue()
    free_slots, is_closed = threading.Semaphore(max_count), False

    def read_futures() -> None:
        try:
            while free_slots.acquire() and not is_closed and (future := next(futures, None)):
                queue.put(future)
        except BaseException as error:
            queue.put(_create_failed_future(error))
        queue.put(None)

    # A daemon, because the source may block for ever.
    context = contextvars.copy_context()
    threading.Thread(None, context.run, "levsgl-map-reader", [read_futures], daemon=True).start()
    try:
        while future := queue.get():
            yield future
            free_slots.release()
    finally:
        is_closed = True
        free_slots.release()


def _create_failed_future(error: BaseException) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def _uses_sqlite(source: object, depth: int = 6) -> bool:
    """Return whether `source` is or wraps a sqlite3 object, which only its own thread may use."""
    if type(source).__module__ == "sqlite3":
        return True
    if not depth or not isinstance(source, Iterator | CellType | tuple):
        return False
    referents = gc.get_referents(source)[:64]
    if isinstance(source, GeneratorType) and source.gi_frame:
        referents += map(source.gi_frame.f_globals.get, source.gi_code.co_names)
    return any(_uses_sqlite(referent, depth - 1) for referent in referents)
