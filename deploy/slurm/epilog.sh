#!/bin/sh
# Slurm's Epilog: stops a job's sampler, if it has one. See docs/site/job-monitoring.md.
# It runs as root, so it reads nothing that a user wrote: a sampler ends when its lock file goes.

lock=/tmp/.glideway-job.${SLURM_JOB_ID-}
if [ -f "$lock" ]; then
    /bin/rm -f -- "$lock" 2>/dev/null
fi
exit 0  # any other status would drain the node
