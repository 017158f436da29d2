"""The versions that pyproject.toml allows are those that the tests are run on."""

import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def pinned(name, file):
    lines = (ROOT / "scripts" / file).read_text(encoding="utf-8").splitlines()
    version = dict(line.split("==") for line in lines if not line.startswith("#"))[name]
    major, minor, _ = map(int, version.split("."))
    return major, minor


@pytest.mark.parametrize("name", ["torch", "transformers", "peft"])
def test_a_library_whose_private_parts_are_called_is_bounded_by_its_tested_versions(name):
    low_major, low_minor = pinned(name, "constraints-lowest.txt")
    major, minor = pinned(name, "constraints.txt")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert f"{name}>={low_major}.{low_minor},<{major}.{minor + 1}" in project["dependencies"]
