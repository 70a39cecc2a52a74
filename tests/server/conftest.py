"""Servers on the tiny model, with and without API keys."""

import pytest

from levsgl_server.app import create_app
from levsgl_server.settings import ServerSettings
from tests.support.servers import serve_app


@pytest.fixture
def url(tiny_decider):
    with serve_app(create_app(tiny_decider)) as url:
        yield url


@pytest.fixture
def authenticated_url(tiny_decider):
    with serve_app(
        create_app(tiny_decider, ServerSettings(keys=("one", "two"), max_states=2))
    ) as url:
        yield url
