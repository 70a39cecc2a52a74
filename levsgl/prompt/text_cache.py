"""A cache for values computed from callers' text."""

_MAX_CHARACTERS = 1_000_000
_MAX_KEY_LENGTH = 32_768


class TextCache[Value](dict[str, Value]):
    """Bounded by the total length of its keys. It is cleared when full, which needs no lock."""

    _character_count = 0

    def add(self, key: str, value: Value) -> Value:
        """Store `value` unless `key` is too long, and return it."""
        if len(key) <= _MAX_KEY_LENGTH:
            if self._character_count + len(key) > _MAX_CHARACTERS:
                self.clear()
                self._character_count = 0
            self._character_count += len(key)
            self[key] = value
        return value
