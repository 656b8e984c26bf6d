"""Finds what this checkout has lost or changed of something that a release has."""

from concurrent.futures import ThreadPoolExecutor


def side_by_side(function, *inputs):
    """Returns the function's result for each input. The calls run at the same time."""
    with ThreadPoolExecutor() as threads:
        return list(threads.map(function, inputs))


def breaks(old, new, path=""):
    """Returns a sentence for each way in which `new` does not keep the description `old`.

    A description is JSON. A table may gain keys and a list may grow at its end, unless what is
    added says that it is "required".
    """
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [f"{path} was {old!r} and is {new!r}"]
    found = []
    for key in old:
        where = f"{path}/{key}"
        found += breaks(old[key], new[key], where) if key in new else [f"{where} is gone"]
    for key in new.keys() - old.keys():
        if isinstance(new[key], dict) and new[key].get("required"):
            found.append(f"{path}/{key} is new and required")
    return found


def keys_of(value, path=""):
    """Returns the path and the JSON type of everything in a value. A list's items share a path."""
    if isinstance(value, dict):
        return {f"{path}: object"}.union(*(keys_of(v, f"{path}/{k}") for k, v in value.items()))
    if isinstance(value, list):
        return {f"{path}: array"}.union(*(keys_of(each, f"{path}[]") for each in value))
    names = {int: "number", float: "number", str: "string", bool: "boolean", type(None): "null"}
    return {f"{path}: {names[type(value)]}"}


def lost_keys(old, new):
    return sorted(keys_of(old) - keys_of(new))
