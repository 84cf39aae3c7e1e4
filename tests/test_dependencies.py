"""What pyproject.toml promises to work with is what the two constraints files test."""

import ast
import importlib.metadata
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [lines for name, lines in PROJECT["optional-dependencies"].items() if name not in ("test", "lint", "bench")]
DECLARED = {canonicalize_name(need.name): need for need in map(Requirement, sum(EXTRAS, PROJECT["dependencies"]))}


def pins(name):
    lines = [line.split("==") for line in (ROOT / name).read_text().splitlines() if line and line[0] != "#"]
    return {canonicalize_name(package): Version(version) for package, version in lines}


def test_every_floor_is_the_version_tested():
    floors, usual = pins("constraints-floors.txt"), pins("constraints.txt")
    for name, need in DECLARED.items():
        assert [Version(bound.version) for bound in need.specifier if bound.operator == ">="] == [floors[name]], name
        assert usual[name] in need.specifier, name


def test_every_library_that_the_package_imports_is_declared():
    imported = set()
    for file in (ROOT / "krr_dask").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported |= {name.partition(".")[0] for name in names}
    providers = importlib.metadata.packages_distributions()
    assert "llvmlite" in imported
    for module in imported - sys.stdlib_module_names - {"krr_dask"}:
        assert DECLARED.keys() & set(map(canonicalize_name, providers[module])), module
