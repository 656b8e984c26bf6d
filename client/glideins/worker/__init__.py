"""What a glidein runs on its node: the job script, and the HTCondor worker that it starts."""
