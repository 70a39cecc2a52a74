import resource
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model

import levsgl
from levsgl.training.storage import lock_run_directory, read_state, write_adapter, write_state
from tests.support.models import ReferenceModel

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-10],
        lambda data: data.replace(b"\7" * 8, b"\0" * 8, 1),
    ],
    ids=["empty", "half", "end", "tensor"],
)
def test_read_state_of_a_corrupt_file_raises(tmp_path, corrupt):
    state = dict.fromkeys(["job", "optimizer", "anchor", "costs", "losses"])
    write_state(tmp_path, state | {"weights": [torch.full((999,), 7, dtype=torch.uint8)]})
    assert read_state(tmp_path, CPU)["weights"][0].sum() == 7 * 999
    path = tmp_path / "training.pt"
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(levsgl.DataError, match=r"training\.pt is truncated or corrupt"):
        read_state(tmp_path, CPU)


def test_write_adapter_to_a_full_disk_keeps_the_stored_adapter(tiny_model_directory, tmp_path):
    config = LoraConfig(r=16, target_modules="all-linear")
    adapter = get_peft_model(ReferenceModel(tiny_model_directory()).model, config)
    write_adapter(tmp_path, adapter)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    max_file_bytes = Path(tmp_path, "adapter_model.safetensors").stat().st_size - 1
    with pytest.raises(levsgl.DataError, match=r"cannot write .*File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
        try:
            write_adapter(tmp_path, adapter)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_second_run_on_one_directory_raises(tmp_path):
    with (
        lock_run_directory(tmp_path),
        pytest.raises(levsgl.DataError, match="another run is writing"),
        lock_run_directory(tmp_path),
    ):
        pass
