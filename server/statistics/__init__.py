"""Queue and run times of finished jobs, by tool and destination."""
