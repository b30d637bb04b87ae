"""Installing the package leaves a vendor's torch and Triton alone."""

from pathlib import Path

import pytest
from packaging.requirements import Requirement

tomllib = pytest.importorskip("tomllib")

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
LISTS = PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()
REQUIREMENTS = [Requirement(line) for lines in LISTS for line in lines]


@pytest.mark.parametrize(
    ("installed", "kept"),
    [
        ("2.11.0a0+abc", True),
        ("2.11.0a0+eb65b36914.nv26.2", True),
        ("2.11.0.dev20260105+rocm7.1", True),
        ("2.11.0+rocm7.2", True),
        ("2.16.0", True),
        ("2.10.0+cu130", False),
    ],
)
def test_every_build_of_torch_from_2_11_on_is_kept(installed, kept):
    (torch,) = (x for x in REQUIREMENTS if x.name == "torch")
    assert torch.specifier.contains(installed, prereleases=True) == kept  # As pip asks.


def test_triton_is_left_to_torch():
    """triton-rocm and pytorch-triton own the same folder, and would not satisfy a requirement."""
    assert not [x for x in REQUIREMENTS if "triton" in x.name.lower()]
