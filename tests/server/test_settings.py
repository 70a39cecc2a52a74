import pytest

import levsgl
from levsgl_server.settings import ServerSettings


def test_settings_reject_empty_key_and_network_host_without_key():
    with pytest.raises(levsgl.LevsglError, match="--api-key"):
        ServerSettings(host="0.0.0.0")
    with pytest.raises(levsgl.LevsglError, match="empty"):
        ServerSettings(keys=("",))
    assert ServerSettings(host="0.0.0.0", keys=("k",)).keys == ("k",)
    assert ServerSettings(host="0.0.0.0", open_to_network=True).host == "0.0.0.0"
