"""Queue and run times of finished jobs, by tool and destination."""

from glideway.server.statistics.index import Statistics

__all__ = ["Statistics"]
