"""Process-wide settings that shorten a command's start-up, which a library could not choose."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# These import SciPy, IPython and every quantizer, none of which a decision uses. torch cannot be
# listed, because it inspects its modules' globals.
_LAZY_IMPORTERS = ("sglang", "transformers")


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Start-up creates a million long-lived objects, and scanning them repeatedly takes seconds."""
    gc.disable()
    try:
        yield
        gc.collect()
        gc.freeze()
    finally:
        gc.enable()


@contextmanager
def defer_dependency_imports() -> Iterator[None]:
    """On Python 3.15, import what `_LAZY_IMPORTERS` import only when they use it."""
    if sys.version_info < (3, 15):
        yield
        return
    sys.set_lazy_imports_filter(_is_deferred)
    sys.set_lazy_imports("all")
    try:
        yield
    finally:
        sys.set_lazy_imports("normal")
        sys.set_lazy_imports_filter(None)


def _is_deferred(importer: str | None, name: str, _: object) -> bool:
    declared_names = getattr(sys.modules.get(importer or ""), "__lazy_modules__", ())
    return name in declared_names or (importer or "").startswith(_LAZY_IMPORTERS)
