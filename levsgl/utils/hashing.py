"""Short hashes of JSON values."""

import hashlib
import json


def hash_json(value: object) -> str:
    """Return 16 hexadecimal digits that depend on `value`, but not on the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
