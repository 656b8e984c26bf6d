"""The import rules of docs/dev/architecture.md."""

import ast

import pytest

from tests.support import ROOT


def imported_modules(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", ["common", "client", "server"])
def test_a_folder_imports_only_itself_and_common(folder):
    used = {
        module.split(".")[1]
        for file in (ROOT / folder).rglob("*.py")
        for module in imported_modules(file)
        if module.startswith("glideway.")
    }
    assert used == {"common", folder}
