"""The layout of docs/dev/architecture.md. `scripts/lint` checks the rules on imports."""

import re

import pytest

from tests.support import ROOT

FOLDERS = ["common", "client", "server", "cli"]
MAX_LOOSE_MODULES = 10


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_top_folder_has_few_loose_modules(folder):
    assert 0 < len(list((ROOT / folder).glob("*.py"))) <= MAX_LOOSE_MODULES


def test_the_architecture_page_names_every_package():
    page = (ROOT / "docs/dev/architecture.md").read_text()
    packages = [file.parent for folder in FOLDERS for file in (ROOT / folder).glob("*/__init__.py")]
    names = [f"`{package.relative_to(ROOT)}/`" for package in packages]
    assert names
    assert [name for name in names if name not in page] == []


def test_the_paths_that_pages_and_source_name_exist():
    mention = re.compile(
        r"(?<![\w/.-])((?:common|client|server|cli|docs|tests|examples)/[\w/.-]+\.(?:py|md|sh))"
    )
    files = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    files += [file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")]
    named = {(file.name, path) for file in files for path in mention.findall(file.read_text())}
    assert named
    assert [(file, path) for file, path in named if not (ROOT / path).exists()] == []
