"""Why a key is not carried over, and what to do instead."""

from glideway.client.migrate.source import SECTIONS, Source

_NEVER_READ = "pyglidein never read it"
_COUNTED = (
    "the client reads the queue itself; `max_total` counts waiting and running glideins, so raise "
    "it if this counted only running ones, and add other jobs that it counted to `other_pilots`"
)
_CLEANED = "each glidein removes its own scratch folder; delete pyglidein's old ones by hand"
_UNUSED = "it had no effect with this scheduler and these sizes; nothing to do"
_NO_FILE = "the client names its own job scripts; nothing to do"
_SECRET = "secrets are never printed; keep it in the file that `secrets_file` names"
_UNUSED_IN_PARTITION = (
    *("mem_per_core", "partition", "node_property", "set_gpu_req"),
    *("pmem_only", "pvmem", "vmem_only", "mem_only"),
    *(f"whole_node_{name}" for name in ("cpus", "memory", "disk", "gpus")),
    *(f"max_{name}_per_job" for name in ("cpus", "memory", "disk", "gpus")),
)
_UNUSED_IN_SUBMIT_FILE = (
    *("local_dir", "custom_footer", "log", "env_wrapper_name"),
    *("gpu_submit", "mem_safety_scale", "mem_scale", "ref_host"),
)
_REASONS = {
    "Mode": {"debug": "every glidein's output is kept; `log_dir` says where"},
    "Glidein": {
        "address": "with `ssh_state`, the client contacts no server; nothing to do",
        "uuid": "a client is known by its `site` and token; its Graphite paths change",
        "tarball": "pyglidein's archive does not fit; set `tarball` to a release of HTCondor",
        "executable": f"{_NEVER_READ} in this section; a script of your own is `start_script`",
        "loc": "it only said where pyglidein's `tarball` was; nothing to do",
        "glidein_script": "[SubmitFile] executable ran in its place, and is now `start_script`",
    },
    "Cluster": {
        "user": "the client counts the glideins of the account that runs it; nothing to do",
        "os": f"{_NEVER_READ}; set `os` only to turn away jobs that ask for another system",
        "cvmfs": f"{_NEVER_READ}; to test for CVMFS, add a script to `health_checks`",
        "running_cmd": _COUNTED,
        "idle_cmd": "the client counts its waiting glideins itself; nothing to do",
        "mma_cmd": "the client works out idle times itself; nothing to do",
        "max_disk": f"{_NEVER_READ}; the limit on disk comes from max_disk_per_job",
        "max_running_jobs": f"{_NEVER_READ}; lower `max_total` if you want this cap",
        "cleanup": _CLEANED,
        "dir_cleanup": _CLEANED,
        **dict.fromkeys(_UNUSED_IN_PARTITION, _UNUSED),
    },
    "SubmitFile": {
        "filename": _NO_FILE,
        "sbatch": f"{_NEVER_READ}; nothing to do",
        "requirements": f"{_NEVER_READ}; to apply it, add a line to `directives`",
        "custom_end": "nothing runs after the worker, which removes its own scratch folder; "
        "other last steps need a `start_script`",
        **dict.fromkeys(_UNUSED_IN_SUBMIT_FILE, _UNUSED),
    },
    "StartdLogging": {
        **dict.fromkeys(("url", "bucket"), "send_startd_logs is off; to upload, add [glideins.s3]"),
        **dict.fromkeys(("access_key", "secret_key"), _SECRET),
    },
}
_OVERRIDABLE = (
    *("submit_command", "max_total_jobs", "max_idle_jobs", "limit_per_submit", "walltime_hrs"),
    *("prioritize_jobs", "cpu_only", "gpu_only", "whole_node", "group_jobs"),
    *(f"min_{name}_per_job" for name in ("cpus", "memory", "disk", "gpus")),
)


def note_left_overs(source: Source, partitions: list[str]) -> None:
    for section, key in source.left_over():
        if section == "Cluster" and key in _OVERRIDABLE:
            reason = "every partition has its own value; nothing to do"
        elif section in partitions or section in SECTIONS:
            reasons = _REASONS.get("Cluster" if section in partitions else section, {})
            reason = reasons.get(key, f"{_NEVER_READ} here; if it is misspelt, mend it and retry")
        else:
            reason = (
                "pyglidein ignored this section; to use it, correct its name or add it to "
                "`partitions`, and migrate again"
            )
        source.note(f"[{section}] {key}", reason)
