"""Prints a part of Glideway's surface as JSON: `python describe.py TOPIC [ARGUMENT]...`.

It runs in every version, so it finds private classes by their names and not by their modules.
"""

import dataclasses
import enum
import functools
import importlib
import inspect
import json
import pkgutil
import sys
from pathlib import Path

import click
import msgspec
import msgspec.inspect


def modules(package):
    found = [importlib.import_module(package)]
    for each in pkgutil.walk_packages(getattr(found[0], "__path__", []), f"{package}."):
        found.append(importlib.import_module(each.name))
    return found


def defined_in(package):
    """Returns the classes and functions that a package or a module defines, by name."""
    return {
        name: value
        for module in modules(package)
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__
    }


def commands():
    """Returns each command's options by flag, and its arguments in order."""
    main = importlib.import_module("glideway.cli.main")
    (root,) = [value for value in vars(main).values() if isinstance(value, click.Group)]
    return dict(_commands("glideway", root, None))


def _commands(name, command, parent):
    context = click.Context(command, parent, **command.context_settings)
    options, arguments = {}, []
    for parameter in command.get_params(context):
        info = parameter.to_info_dict()
        facts = {key: info.get(key) for key in ("required", "nargs", "multiple", "is_flag")}
        facts["default"] = repr(info["default"])
        facts |= {key: info["type"].get(key) for key in ("min", "max")}
        facts["choices"] = dict.fromkeys(info["type"].get("choices", ()), True)
        if isinstance(parameter, click.Argument):
            arguments.append(facts)
        else:
            options |= dict.fromkeys(parameter.opts + parameter.secondary_opts, facts)
    yield name, {"options": options, "arguments": arguments}
    if isinstance(command, click.Group):
        for word in command.list_commands(context):
            yield from _commands(f"{name} {word}", command.get_command(context, word), context)


def settings(*files):
    """Returns the value of every setting once each file, site-* or server-*, has been loaded."""
    load = defined_in("glideway.common.config")["load"]
    classes = {
        "site": pkgutil.resolve_name("glideway.client.settings:ClientSettings"),
        "server": pkgutil.resolve_name("glideway.server.settings:ServerSettings"),
    }
    return {
        file.stem: _as_tables(load(classes[file.stem.partition("-")[0]], file))
        for file in map(Path, files)
    }


def _as_tables(value):
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        plugins_tables = fields.pop("tables", {})
        return _as_tables(fields | plugins_tables)
    if isinstance(value, dict):
        return {key: _as_tables(each) for key, each in value.items()}
    return value


def messages():
    """Returns the layout of each struct that travels, or that an adapter fills in, by name."""
    classes = defined_in("glideway.common") | defined_in("glideway.client.snapshot")
    structs = [each for each in classes.values() if isinstance(each, msgspec.StructMeta)]
    return {each.__name__: _layout(msgspec.inspect.type_info(each)) for each in structs}


def _layout(info):
    if isinstance(info, msgspec.inspect.StructType):
        fields = [
            {
                "name": field.encode_name,
                "required": field.required,
                "default": _default(field),
                "type": _layout(field.type),
            }
            for field in info.fields
        ]
        return {"class": info.cls.__name__, "array_like": info.array_like, "fields": fields}
    if isinstance(info, msgspec.inspect.EnumType):
        return {"values": {member.name: member.value for member in info.cls}}
    if isinstance(info, msgspec.inspect.Type):
        facts = {key: _layout(value) for key, value in msgspec.structs.asdict(info).items()}
        return {"kind": type(info).__name__, **facts}
    return [_layout(each) for each in info] if isinstance(info, tuple) else info


def _default(field):
    if field.default is not msgspec.NODEFAULT:
        return msgspec.to_builtins(field.default)
    return None if field.default_factory is msgspec.NODEFAULT else "from a factory"


def classes(*paths):
    """Returns the bases, constants and signatures of the classes at these dotted paths."""
    return {path: _class(pkgutil.resolve_name(path)) for path in paths}


def _class(kind):
    members = {}
    for name in dir(kind):
        member = inspect.getattr_static(kind, name, None)
        member = getattr(member, "__func__", member)
        if name.startswith("_") and name != "__init__":
            continue
        if inspect.isfunction(member):
            members[name] = _parameters(member)
        elif isinstance(member, property | functools.cached_property):
            members[name] = "property"
        elif isinstance(member, bool | tuple | enum.Enum):
            members[name] = member
    return {
        "bases": dict.fromkeys((base.__name__ for base in kind.__mro__[1:]), True),
        "members": members,
        "abstract": sorted(getattr(kind, "__abstractmethods__", ())),
    }


def _parameters(function):
    by_position, by_name = [], {}
    for each in inspect.signature(function).parameters.values():
        facts = {"name": each.name, "required": each.default is each.empty}
        if each.kind == each.KEYWORD_ONLY:
            by_name[each.name] = facts
        else:
            by_position.append(facts)
    return {"by position": by_position, "by name": by_name}


def released_api(state_dir):
    """Returns the names of the RPC methods and the routes' patterns. For releases only."""
    from glideway.server.application import Application
    from glideway.server.posts import POSTS
    from glideway.server.service import Service
    from glideway.server.settings import ServerSettings

    service = Service(ServerSettings(state_dir=Path(state_dir)))
    rules = Application(service).wildcard_router.rules
    service.close()
    return {
        "methods": list(service.methods),
        "GET": [rule.matcher.regex.pattern for rule in rules],
        "POST": [f"/{name}$" for name in POSTS],
    }


if __name__ == "__main__":
    topics = {each.__name__: each for each in (commands, settings, messages, classes, released_api)}
    print(json.dumps(topics[sys.argv[1]](*sys.argv[2:]), default=str))
