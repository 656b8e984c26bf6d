"""The public import path of `Launch`, which adapters in other packages use."""

from glideway.client.schedulers.launch import Launch

__all__ = ["Launch"]
