"""What pyproject.toml tells pip."""

import re
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.utils import canonicalize_name

CHECKOUT = Path(__file__).parents[1]
PROJECT = (CHECKOUT / "pyproject.toml").read_text("utf-8")


def test_the_version_is_not_that_of_an_earlier_release():
    """From a wheel or a git URL, pip installs nothing over a copy of the same version."""
    _, *earlier = re.findall(r"(?m)^## (\S+)", (CHECKOUT / "CHANGELOG.md").read_text("utf-8"))
    assert re.search(r'(?m)^version = "(.*)"', PROJECT)[1] not in earlier


def test_the_package_imports_each_of_its_dependencies():
    listed = re.search(r"(?ms)^dependencies = \[(.*?)^\]", PROJECT)[1]
    source = "\n".join(path.read_text("utf-8") for path in CHECKOUT.glob("nbdist/**/*.py"))
    modules, owners = re.findall(r"(?m)^ *(?:from|import) (\w+)", source), packages_distributions()
    imported = {canonicalize_name(name) for module in modules for name in owners.get(module, ())}
    assert set(re.findall(r'(?m)^ *"([\w-]+)', listed)) <= imported
