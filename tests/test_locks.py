"""The lock files under requirements/ against the files that they are compiled from."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.data import REPOSITORY_ROOT

LOCK_NAMES = ["dev", "peers", "sglang", "uv"]


def read_requirements(file_name):
    text = re.sub(r"#.*", "", (REPOSITORY_ROOT / "requirements" / file_name).read_text())
    return [Requirement(line.strip()) for line in text.splitlines() if line.strip()]


def read_inputs(lock_name):
    if lock_name != "dev":
        return read_requirements(f"{lock_name}.in")
    metadata = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    lines = metadata["project"]["dependencies"] + metadata["dependency-groups"]["dev"]
    for extra_name in ("cpu", "train", "plots", "mcp"):
        lines += metadata["project"]["optional-dependencies"][extra_name]
    return map(Requirement, lines)


@pytest.mark.parametrize("lock_name", LOCK_NAMES)
def test_lock_file_contains_no_url(lock_name):
    assert "://" not in (REPOSITORY_ROOT / f"requirements/{lock_name}.txt").read_text()


@pytest.mark.parametrize("lock_name", LOCK_NAMES)
def test_lock_file_satisfies_input_requirements(lock_name):
    versions = {
        canonicalize_name(pin.name): str(pin.specifier).removeprefix("==")
        for pin in read_requirements(f"{lock_name}.txt")
    }
    environment = {"python_version": (REPOSITORY_ROOT / ".python-version").read_text().strip()}
    for requirement in read_inputs(lock_name):
        if requirement.marker is None or requirement.marker.evaluate(environment):
            version = versions.get(canonicalize_name(requirement.name))
            assert version and requirement.specifier.contains(version, prereleases=True), (
                f"{requirement} is not locked; run `make lock`"
            )
