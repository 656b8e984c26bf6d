"""Reads the runners and destinations of Galaxy's job configuration, in each of its forms."""

from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree

from glideway.common.config.loader import read_text
from glideway.common.config.pulsar import Unresolved, read_yaml
from glideway.common.errors import ConfigError

Entries = dict[str, dict[Any, Any]]  # the options of each, by its id


class Sections(NamedTuple):
    """The two parts of the job configuration that lead from a destination to a broker."""

    runners: Entries
    destinations: Entries


def read_sections(file: Path) -> Sections:
    """Reads job_conf.yml, job_conf.xml, or galaxy.yml with `job_config`. Raises ConfigError."""
    text = read_text(file).lstrip()
    return _from_xml(file, text) if text.startswith("<") else _from_yaml(file)


def _from_yaml(file: Path) -> Sections:
    content = read_yaml(file)
    if "runners" not in content and isinstance(galaxy := content.get("galaxy"), dict):
        if not isinstance(inner := galaxy.get("job_config"), dict):
            fix = "name the file that its `job_config_file` names, usually job_conf.yml"
            raise ConfigError(f"{file} is Galaxy's main file, and has no `job_config`; {fix}")
        content = inner
    execution = content.get("execution")
    environments = execution.get("environments") if isinstance(execution, dict) else None
    return Sections(_entries(content.get("runners")), _entries(environments))


def _entries(section: object) -> Entries:
    """A section's entries by id. Galaxy takes a mapping, or a list of entries with an `id`."""
    if isinstance(section, list):
        return {
            str(each["id"]): each for each in section if isinstance(each, dict) and "id" in each
        }
    pairs = section.items() if isinstance(section, dict) else ()
    return {str(name): each for name, each in pairs if isinstance(each, dict)}


def _from_xml(file: Path, text: str) -> Sections:
    try:
        root = ElementTree.fromstring(text)
    except ParseError as error:
        raise ConfigError(f"{file} is not valid XML near line {error.position[0]}") from None
    except ValueError:
        raise ConfigError(f"{file} declares XML entities; write their values out") from None
    if root.find("plugins//expand") is not None:
        raise ConfigError(f"{file} has macros in <plugins>; write the runners out")
    runners, destinations = root.iterfind("plugins/plugin"), root.iterfind("destinations/*")
    return Sections(_entries([*map(_options, runners)]), _entries([*map(_options, destinations)]))


def _options(element: Element) -> dict[str, Any]:
    """An element's attributes and its <param> children."""
    options: dict[str, Any] = {}
    for param in element.iterfind("param"):
        value: object = (param.text or "").strip()
        if param.get("from_environ"):
            value = Unresolved("comes from Galaxy's environment (`from_environ`); write it out")
        options[param.get("id", "")] = value
    return options | element.attrib
