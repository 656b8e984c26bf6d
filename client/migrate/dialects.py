"""What pyglidein requested from each scheduler, and the `size_directives` that do the same."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from glideway.client.migrate.source import IniSection, PyglideinFile
from glideway.common.config.loader import suggest

_TORQUE_MEMORY = {
    "pmem_only": "pmem={each}mb",
    "pvmem": "pmem={each}mb,vmem={all}mb",
    "vmem_only": "vmem={all}mb",
    "mem_only": "mem={all}mb",
}


@dataclass(frozen=True)
class Dialect:
    """How pyglidein submitted to one scheduler."""

    scheduler: str  # Glideway's name for it
    program: str  # the submit command
    prefix: str  # what begins a directive in a job script
    size_directives: Callable[[IniSection], list[str] | None]
    name_options: tuple[str, ...] = ()  # the options that set a job's name
    memory_margin: float = 1.05
    has_memory_per_core: bool = True


def dialect_of(source: PyglideinFile) -> Dialect:
    """The dialect for the file's `scheduler`. Raises ConfigError if there is none."""
    cluster = source["Cluster"]
    if "scheduler" not in cluster:
        raise cluster.refuse("scheduler", "is missing; is this a pyglidein site file?")
    name = cluster.text("scheduler").lower()
    if name not in _DIALECTS:
        raise cluster.refuse("scheduler", f"is not known; {suggest(name, _DIALECTS)}")
    return _DIALECTS[name]


def _literal(text: str) -> str:
    """Escapes braces, so that `size_directives` does not take them for placeholders."""
    return text.replace("{", "{{").replace("}", "}}")


def _slurm(partition: IniSection) -> list[str] | None:
    submit = partition.source["SubmitFile"]
    if not (option := submit.text("gpu_submit")):
        return None
    gpus, counts = re.subn(r"%[dis]", "{gpus}", _literal(option))
    if counts != 1:
        raise submit.refuse("gpu_submit", "needs one %d, for the number of GPUs")
    size = ["--nodes=1", "--ntasks-per-node={cpus}", "--mem={memory_mb}", gpus]
    return [f"#SBATCH {option}" for option in (*size, "--time={walltime_minutes}")]


def _torque(partition: IniSection) -> list[str]:
    nodes = "nodes=1:ppn={cpus}"
    if node_property := partition.text("node_property"):
        nodes += f":{_literal(node_property)}"
    if partition.flag("set_gpu_req", True):
        requests = [nodes + "{if_no_gpus}", nodes + ":gpus={gpus}"]
    else:
        requests = [nodes]
    forms = [form for key, form in _TORQUE_MEMORY.items() if partition.flag(key)]
    # pyglidein divided a whole node's memory among its cores only if `mem_per_core` was set.
    undivided = partition.flag("whole_node") and "mem_per_core" not in partition
    each = "{memory_mb}" if undivided else "{memory_per_cpu_mb}"
    memory = (forms or ["pmem={each}mb,mem={all}mb"])[0].format(each=each, all="{memory_mb}")
    return [f"#PBS -l {request}" for request in (*requests, memory, "walltime={walltime_hms}")]


def _lsf(partition: IniSection) -> list[str]:
    submit = partition.source["SubmitFile"]
    host = submit.text("ref_host")
    walltime = "{walltime_minutes}" + (f"/{_literal(host)}" if host else "")
    options = [f"-W {walltime}", f"-M {_lsf_memory(submit)}", "-n {cpus}"]
    own = [*submit.lines("custom_header"), *submit.lines("custom_middle")]
    # Without a span, LSF may spread a glidein over several hosts. It refuses a job with two spans.
    if not any("span[" in text for text in (*own, partition.text("submit_command"))):
        options.append('-R "span[hosts=1]"{if_multicore}')
    return [f"#BSUB {option}" for option in options]


def _lsf_memory(submit: IniSection) -> str:
    """The value for -M, in the unit that `mem_scale` implies."""
    per_megabyte = f"{1000 * submit.number('mem_scale', 1):.9g}"
    if re.fullmatch("10*", per_megabyte):
        return "{memory_mb}" + per_megabyte[1:]
    if per_megabyte == "1024":
        return "{memory_kb}"
    problem = "can be converted only if it is 1.024, or a power of ten from 0.001"
    advice = "-M is written with the unit MB instead, so check that your LSF accepts that"
    submit.note("mem_scale", f"{problem}; {advice}", todo=True)
    return "{memory_mb}MB"


def _grid_engine(partition: IniSection) -> list[str]:
    return [
        "#$ -l h_rss={memory_per_cpu_mb}M",
        "#$ -l tmpdir_size={disk_per_cpu_mb}M",
        "#$ -l gpu={gpus}",
        "#$ -pe multicore {cpus}{if_multicore}",
        "#$ -l h_rt={walltime_hms}",
    ]


_GRID_ENGINE = Dialect("gridengine", "qsub", "#$", _grid_engine, ("-N",), has_memory_per_core=False)
_DIALECTS = {
    "htcondor": Dialect(
        "htcondor", "condor_submit", "", lambda _: None, (), 1.1, has_memory_per_core=False
    ),
    "slurm": Dialect("slurm", "sbatch", "#SBATCH", _slurm, ("-J", "--job-name")),
    "pbs": Dialect("torque", "qsub", "#PBS", _torque, ("-N",)),  # nodes=1:ppn=N is Torque's syntax
    "lsf": Dialect("lsf", "bsub", "#BSUB", _lsf, ("-J",)),
    "uge": _GRID_ENGINE,
    "sge": _GRID_ENGINE,
}
