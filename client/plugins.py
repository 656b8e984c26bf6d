"""The table of schedulers: each name that `scheduler` can take, and the class behind it."""

from glideway.common.config.plugins import Plugins

SCHEDULERS = Plugins(
    "scheduler",
    base="glideway.client.schedulers.base:Scheduler",
    group="glideway.schedulers",
    # `auto` takes the first that is installed. Slurm comes early, as it may bring a `qstat` too.
    built_in={
        "slurm": "glideway.client.schedulers.slurm.adapter:Slurm",
        "lsf": "glideway.client.schedulers.lsf.adapter:Lsf",
        "gridengine": "glideway.client.schedulers.gridengine.adapter:GridEngine",
        "pbs": "glideway.client.schedulers.pbs.pro:Pbs",
        "torque": "glideway.client.schedulers.pbs.torque:Torque",
        "htcondor": "glideway.client.schedulers.htcondor.adapter:HTCondor",
        "kubernetes": "glideway.client.schedulers.kubernetes.adapter:Kubernetes",
        "local": "glideway.client.schedulers.local.adapter:Local",
    },
)
