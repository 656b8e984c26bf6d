#!/bin/sh
# Slurm's TaskProlog: starts a sampler for a job that asks for one. See docs/site/job-monitoring.md.
# It runs as the job's user, before each task. For other jobs it starts no process.

marker='[GM]'                         # in the job's name; empty for none
nice=''                               # or this nice value of the sbatch or srun command
cluster=''                            # empty for SLURM_CLUSTER_NAME
interval=10                           # seconds between samples
drop_dir='/shared/glideway/samples'   # the client's `jobwatch_dir`
python='/opt/glideway/bin/python'     # one that has Glideway

trap 'exit 0' EXIT  # any other status would fail the job

has_marker() {
    [ -n "$marker" ] && case ${SLURM_JOB_NAME-} in *"$marker"*) ;; *) false ;; esac
}
has_nice() {
    [ -n "$nice" ] && [ "${SLURM_PRIO_PROCESS-}" = "$nice" ]
}

has_marker || has_nice || exit
[ "${SLURM_LOCALID:-0}" = 0 ] || exit
case ${SLURM_JOB_ID-} in '' | *[!0-9]*) exit ;; esac

exec </dev/null >/dev/null 2>&1  # Slurm obeys what we print, and waits for the pipe to close
PATH=/usr/bin:/bin               # the environment is the job's
unset LD_PRELOAD LD_LIBRARY_PATH
trap '' HUP USR1 USR2            # `scancel --signal` is meant for the job
cd / || exit

# Slurm kills our process group when we exit, so the sampler leaves it first.
# The lock admits one sampler for each job and node. epilog.sh knows its name.
lock=/tmp/.glideway-job.$SLURM_JOB_ID
setsid sh -c '"$@" &' sh flock --nonblock "$lock" \
    "$python" -I -m glideway.cli jobwatch --lock-file="$lock" --drop-dir="$drop_dir" \
    --cluster="${cluster:-${SLURM_CLUSTER_NAME-}}" --interval="$interval"
