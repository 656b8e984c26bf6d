"""What a glidein runs on its node: the job script, and the HTCondor worker that it starts.

`job_script` joins the shell scripts into one. job.sh prepares the node and cleans up, health.sh
runs the site's checks, and confine.sh limits the worker's rights. Within those limits, worker.sh
runs HTCondor with the settings from `condor_config`, advertise.sh adds what the node offers, and
activity.sh logs what the pool's jobs did.
`profile` says what the settings fix of the worker's ad, for `condor_config` and for the server.
"""
