"""The site's own parts of a glidein's job: submit arguments, lines, variables and its name."""

import glob
import re
import shlex
from pathlib import PurePosixPath

from glideway.client.migrate.dialects import Dialect
from glideway.client.migrate.source import Section, Source


def submit_arguments(partition: Section, dialect: Dialect) -> list[str]:
    key = "submit_command"
    command = partition.text(key).removesuffix("<")  # bsub reads the script on standard input
    try:
        words = shlex.split(command)
    except ValueError:
        raise partition.refuse(key, "has a quote that is not closed") from None
    if not words:
        return []
    programs = [PurePosixPath(word).name for word in words]
    start = programs.index(dialect.program) + 1 if dialect.program in programs else 1
    if words[:start] != [dialect.program]:
        setting = f"`{dialect.program}` in [commands] to: {shlex.join(words[:start])}"
        partition.note(key, f"does not run plain {dialect.program}; set {setting}", todo=True)
    unquoted = re.sub(r"""'[^']*'|"[^"$`]*\"""", "", command)
    if re.search(r"[$`|;&<>]|\s~", unquoted):
        advice = "write out what it stands for in `submit_arguments`"
        partition.note(key, f"has shell syntax, and no shell reads it now; {advice}", todo=True)
    return words[start:]


def custom_lines(source: Source, dialect: Dialect) -> tuple[list[str], list[str]]:
    """The directives, and the shell lines."""
    submit = source["SubmitFile"]
    lines = submit.lines("custom_header") + submit.lines("custom_middle")
    if dialect.scheduler == "htcondor":
        log = [f"log = {file}" for file in submit.lines("log")]
        return log + lines + submit.lines("custom_footer"), []
    directives: list[str] = []
    setup: list[str] = []
    for line in lines:
        # Only Grid Engine heeded a directive that followed a command.
        heeded = dialect.scheduler == "gridengine" or all(s.startswith("#") for s in setup)
        (directives if heeded and line.startswith(dialect.prefix) else setup).append(line)
    return directives, setup


def variables(source: Source) -> tuple[dict[str, str], list[str]]:
    """The plain ones, and shell lines for those whose value the node works out."""
    glidein, custom = source["Glidein"], source["CustomEnv"]
    names = {"resourcename": "ResourceName", "cluster": "CLUSTER"}
    values = {name: glidein.text(key) for key, name in names.items() if key in glidein}
    if source["SubmitFile"].flag("cvmfs_job_wrapper"):
        values["CVMFS_JOB_WRAPPER"] = "1"
    exports = []
    for name in source.sections.get("CustomEnv", {}):
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise custom.refuse(name, "is not a variable's name; use letters, digits and _")
        value = custom.text(name)
        if re.search(r"""[$`"'\\]|^~""", value):
            exports.append(f"export {name}={value}")
        elif value or not custom.value(name):  # else it was withheld as a secret
            values[name] = value
    return values, exports


def pilot_names(partition: Section, dialect: Dialect, options: list[str]) -> list[str]:
    """Patterns for the names of pyglidein's jobs. Of the options, the last wins."""
    submit = partition.source["SubmitFile"]
    if dialect.scheduler == "htcondor":
        return [_base_name(submit.text("env_wrapper_name") or "env_wrapper.sh")]
    arrays = partition.flag("group_jobs")
    option = "|".join(dialect.name_options)
    named = re.findall(rf"""(?:^|\s)(?:{option})[\s=]*("[^"]+"|'[^']+'|\S+)""", " ".join(options))
    if named:
        name = glob.escape(named[-1].strip("\"'"))
    elif dialect.scheduler == "slurm":
        name = "glidein"
    elif dialect.scheduler == "lsf":
        # Its arrays were named "[1-N]"; a job without a name goes by the text of its script.
        return ["[[]*]" if arrays else "#!/bin/bash*#BSUB -W *"]
    else:
        name = _base_name(submit.text("filename") or "submit.pbs")
    return [name, f"{name}-[0-9]*"] if arrays and dialect.scheduler == "torque" else [name]


def _base_name(path: str) -> str:
    return glob.escape(PurePosixPath(path).name)
