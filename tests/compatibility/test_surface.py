"""Commands, flags, settings and message layouts, compared with what the release has."""

import tomllib
from pathlib import Path

import pytest

from tests.compatibility.compare import breaks, lost_keys, side_by_side
from tests.compatibility.versions import CURRENT

SETTINGS_FILES = sorted(Path(__file__).with_name("settings").glob("*.toml"))


def describe_both(release, *arguments):
    return side_by_side(lambda version: version.describe(*arguments), release, CURRENT)


def test_every_command_and_flag_is_kept(release):
    old, new = describe_both(release, "commands")
    assert old["glideway token add"]["options"]["--role"]["default"] == "'site'"
    assert breaks(old, new) == []


@pytest.fixture(scope="module")
def settings(release):
    return describe_both(release, "settings", *SETTINGS_FILES)


@pytest.mark.parametrize("name", [file.stem for file in SETTINGS_FILES])
def test_a_settings_file_gives_the_same_values_and_defaults(settings, name):
    old, new = (each[name] for each in settings)
    given = tomllib.loads(SETTINGS_FILES[0].with_stem(name).read_text())
    # A plugin's table is loaded only if the file has it, as the *-defaults files do.
    left_out = old.keys() - new.keys() - given.keys()
    assert breaks({key: old[key] for key in old.keys() - left_out}, new) == []


def dotted_keys(table, prefix=""):
    for key, value in table.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from dotted_keys(value, f"{prefix}{key}.")


@pytest.mark.parametrize("role", ["site", "server"])
def test_the_settings_files_set_every_key_of_the_release(settings, role):
    known, given = set(), set()
    for file in SETTINGS_FILES:
        if file.stem.startswith(role):
            known.update(dotted_keys(settings[0][file.stem]))
            given.update(dotted_keys(tomllib.loads(file.read_text())))
    assert known == given


def nested_classes(layout):
    """Returns the names of all structs in a layout, and takes them out of it."""
    if isinstance(layout, list):
        return set().union(*map(nested_classes, layout))
    if not isinstance(layout, dict):
        return set()
    name = layout.pop("class", None)
    return nested_classes(list(layout.values())) | ({name} if name else set())


def test_messages_keep_their_fields_in_order_and_gain_only_optional_ones_at_the_end(release):
    old, new = describe_both(release, "messages")
    # A class's name does not travel, so a struct inside another is matched by its place there.
    inner = set().union(*(nested_classes(layout) - {name} for name, layout in old.items()))
    outer = {name: old[name] for name in old.keys() - inner}
    assert {"ReportCall", "Allocation", "Status", "Snapshot"} <= outer.keys()
    assert breaks(outer, new) == []


FIELDS = [{"name": "cpus", "required": True}, {"name": "gpus", "required": False}]


@pytest.mark.parametrize(
    ("new", "first_break"),
    [
        ({"fields": FIELDS, "more": 1}, None),
        ({"fields": [*FIELDS, {"name": "disk", "required": False}]}, None),
        (
            {"fields": [*FIELDS, {"name": "disk", "required": True}]},
            "/fields/2 is new and required",
        ),
        ({"fields": FIELDS[::-1]}, "/fields/0/name was 'cpus' and is 'gpus'"),
        ({"fields": FIELDS[:1]}, "/fields/1 is gone"),
        ({}, "/fields is gone"),
    ],
)
def test_the_comparison_allows_only_optional_additions(new, first_break):
    assert next(iter(breaks({"fields": FIELDS}, new)), None) == first_break


def test_a_key_is_lost_if_it_is_missing_or_has_another_type():
    old = {"sites": [{"site": "cedar", "age": 1, "connected": True}]}
    new = {"sites": [{"name": "cedar", "age": 2.5, "connected": 1}], "more": None}
    assert lost_keys(old, new) == ["/sites[]/connected: boolean", "/sites[]/site: string"]
