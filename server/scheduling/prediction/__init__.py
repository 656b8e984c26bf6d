"""Predicts how long a job will wait, from what one site or partition has reported."""

from glideway.server.scheduling.prediction.predictor import AMPLE, Budget, Predictor

__all__ = ["AMPLE", "Budget", "Predictor"]
