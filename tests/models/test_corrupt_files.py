import shutil

import pytest
import torch
from safetensors.torch import load_file

import levsgl


@pytest.mark.parametrize("fraction", [0, 0.001, 0.5])
@pytest.mark.parametrize(
    "file_name", ["model.safetensors", "pytorch_model.bin", "adapter_model.safetensors"]
)
def test_load_with_truncated_weights_raises_one_line(
    tiny_model_directory, trained_adapter, tmp_path, file_name, fraction
):
    source = trained_adapter[0] if file_name.startswith("adapter") else tiny_model_directory()
    directory = shutil.copytree(source, tmp_path / "model")
    path = directory / file_name
    if path.suffix == ".bin":
        torch.save(load_file(directory / "model.safetensors"), path)
        (directory / "model.safetensors").unlink()
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(levsgl.ModelError, match=r"^cannot load '.*model': .*$"):
        levsgl.load(directory, device="cpu")


def test_load_with_config_that_is_not_an_object_raises(tmp_path):
    (tmp_path / "config.json").write_text("[]")
    with pytest.raises(levsgl.ModelError, match=r"config\.json is not a JSON object"):
        levsgl.load(tmp_path)
