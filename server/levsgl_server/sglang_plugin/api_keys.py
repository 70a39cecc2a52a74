"""Makes `LEVSGL_API_KEY` guard SGLang's own routes under `levsgl launch`.

SGLang takes a single key, and only from its arguments. Without `--api-key` it is given a random
one, and a request that carries a levsgl key is forwarded with that. SGLang's rules for public and
admin routes then apply unchanged, and levsgl keys never enter its configuration or its logs.
"""

import hmac
import secrets
from argparse import Namespace
from collections.abc import Sequence

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import Scope

from levsgl_server.settings import read_environment_keys

INTERNAL_KEY = secrets.token_hex(32)


def set_internal_key(_server_args_class: type, arguments: Namespace) -> None:
    """A hook that runs before SGLang builds its `ServerArgs` from `arguments`."""
    if read_environment_keys() and not arguments.api_key:
        arguments.api_key = INTERNAL_KEY


def replace_key(scope: Scope, accepted_keys: Sequence[str], sglang_key: str) -> Scope:
    """Return `scope` with `sglang_key` as its bearer token, if it has one of `accepted_keys`."""
    scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
    request_key = token.strip().encode("latin-1")
    matches = [hmac.compare_digest(request_key, key.encode()) for key in accepted_keys]
    if scheme.lower() != "bearer" or not any(matches):
        return scope
    scope = dict(scope)
    MutableHeaders(scope=scope)["authorization"] = f"Bearer {sglang_key}"
    return scope
