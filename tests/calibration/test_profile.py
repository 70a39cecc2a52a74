import json

import pytest

import levsgl
from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.profile import SHIPPED_PROFILE_DIRECTORY, Profile
from levsgl.defaults import CPU_MODEL
from levsgl.prompt.format import load_format


@pytest.fixture
def profile_path(tiny_decider, tmp_path):
    path = tmp_path / "profile.json"
    Profile(identity=tiny_decider.identity, calibrations=[Calibrator()]).save(path)
    return path


def test_load_with_profile_of_other_model_or_format_raises(tiny_model_directory, profile_path):
    with pytest.raises(levsgl.CalibrationError, match="fitted for llama@"):
        levsgl.load(tiny_model_directory("qwen3"), calibration=profile_path)
    with pytest.raises(levsgl.CalibrationError, match="prompt format default@"):
        levsgl.load(
            tiny_model_directory(), calibration=profile_path, prompt_format="questions-first"
        )


def test_profile_load_with_newer_version_raises(profile_path):
    profile_path.write_text(json.dumps(json.loads(profile_path.read_text()) | {"version": 99}))
    with pytest.raises(levsgl.DataError, match="newer version"):
        Profile.load(profile_path)


def test_profile_id_survives_save_and_load_and_follows_model_copy(tmp_path):
    profile = Profile.load(next(SHIPPED_PROFILE_DIRECTORY.glob("*.json")))
    profile_id = profile.id
    assert profile.id is profile_id
    profile.save(tmp_path / "copy.json")
    loaded_profile = Profile.load(tmp_path / "copy.json")
    assert (loaded_profile == profile, loaded_profile.id) == (True, profile_id)
    for deep in (False, True):
        assert profile.model_copy(update={"calibrations": []}, deep=deep).id != profile_id


def test_load_without_profile_logs_calibration_hint(tiny_model_directory, caplog):
    levsgl.load(tiny_model_directory()).close()
    assert "levsgl calibrate" in caplog.text


def test_shipped_profile_matches_default_model_and_format():
    profile = Profile.load(SHIPPED_PROFILE_DIRECTORY / "smollm3-3b.json")
    assert profile.identity.model == CPU_MODEL
    assert profile.identity.format == load_format("default").identity
    assert profile.find_calibrator("high", 1).general.keys() == {"noul", "choice", "score"}
