import shutil

import pytest
import transformers

import levsgl
from levsgl.models.checkpoint import SETTINGS_FILE_NAME, CheckpointSettings
from levsgl.prompt.format import load_format
from levsgl.training.export import export
from tests.support.data import NOUL, STATE
from tests.support.models import ARCHITECTURES, ReferenceModel


def copy_with_exit(model_directory, destination, exit_depth):
    shutil.copytree(model_directory, destination)
    settings = CheckpointSettings(format=load_format("default"), exit_depth=exit_depth)
    (destination / SETTINGS_FILE_NAME).write_text(settings.model_dump_json(by_alias=True))
    return destination


@pytest.mark.parametrize(
    ("architecture", "exit_depth"),
    [(name, 3) for name in ARCHITECTURES if "gemma4" not in name] + [("gemma3", 1)],
)
def test_truncated_export_matches_low_effort(
    architecture, exit_depth, tiny_model_directory, tmp_path
):
    directory = copy_with_exit(tiny_model_directory(architecture), tmp_path / "model", exit_depth)
    _, low_directory = export(directory, tmp_path / "export")
    with levsgl.load(directory, calibration=False, device="cpu") as decider:
        ReferenceModel(low_directory).assert_matches(decider.system_one(STATE, NOUL, effort="low"))
    config = transformers.AutoConfig.from_pretrained(low_directory).get_text_config()
    for name in ("layer_types", "no_rope_layers"):
        assert len(getattr(config, name, None) or range(exit_depth)) == exit_depth


@pytest.mark.parametrize(
    ("architecture", "expected_message"),
    [
        ("gemma4", "cannot truncate this gemma4_text model"),
        ("gemma4-unified-multimodal", "cannot truncate this gemma4_unified_text model"),
        ("lfm2", "lfm2 model include no attention layer"),
        ("qwen3.5", "qwen3_5_text model include no attention layer"),
    ],
)
def test_unsupported_truncation_is_rejected_by_model_type(
    architecture, expected_message, tiny_model_directory, tmp_path
):
    directory = copy_with_exit(tiny_model_directory(architecture), tmp_path / "model", 1)
    with pytest.raises(levsgl.ModelError, match=expected_message):
        export(directory, tmp_path / "export")
    assert not (tmp_path / "export").exists()
