"""Orders destinations by where a job will finish soonest."""
