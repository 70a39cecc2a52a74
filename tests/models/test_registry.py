"""The registry against the tiny models that the engine's and the trainer's tests run."""

import pytest

from levsgl.models.registry import MODEL_FAMILIES, find_model_family
from tests.support.models import ARCHITECTURES, UNREGISTERED_ARCHITECTURES, build_tiny_model


def build_text_config(architecture):
    return build_tiny_model(architecture).config.get_text_config()


def test_every_registered_family_has_a_tiny_model():
    assert {build_text_config(architecture).model_type for architecture in ARCHITECTURES} == set(
        MODEL_FAMILIES
    )


@pytest.mark.parametrize("architecture", [*UNREGISTERED_ARCHITECTURES, "gemma3-bidirectional"])
def test_unregistered_or_bidirectional_model_has_no_family(architecture):
    assert find_model_family(build_text_config(architecture)) is None


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [("phi3", True), ("phi3-longrope", False), ("llama-dynamic-rope", False)],
)
def test_length_dependent_rope_disables_cuda_graphs(architecture, expected):
    assert find_model_family(build_text_config(architecture)).supports_cuda_graphs == expected
