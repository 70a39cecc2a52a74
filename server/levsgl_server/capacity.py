"""Divides a limited resource among API keys, so that one key cannot take all of it."""

from dataclasses import dataclass

from levsgl_server.errors import build_overload_error


@dataclass
class SharedCapacity:
    limit: int
    used: int = 0


@dataclass
class CapacityShare:
    """One key's use. It may always take `reserved`, even while other keys fill `shared`."""

    shared: SharedCapacity
    reserved: int
    used: int = 0

    def check_available(self, amount: int) -> None:
        """Raise the overload error unless `amount` more can be taken."""
        if self.shared.used + amount > self.shared.limit and self.used + amount > self.reserved:
            raise build_overload_error()

    def acquire(self, amount: int) -> None:
        self.check_available(amount)
        self.used += amount
        self.shared.used += amount

    def release(self, amount: int) -> None:
        self.used -= amount
        self.shared.used -= amount


def divide_capacity(limit: int, key_count: int) -> list[CapacityShare]:
    """Return a share for each key. Their reserves add up to half of `limit`."""
    shared = SharedCapacity(limit)
    return [CapacityShare(shared, max(1, limit // (2 * key_count))) for _ in range(key_count)]
