"""What a glidein runs on its node: the job script, and the HTCondor worker that it starts.

`job_script` joins three shell scripts into one. job.sh prepares the node and cleans up, confine.sh
limits the worker's rights, and worker.sh runs HTCondor with the settings from `condor_config`.
"""
