"""The adapters for PBS Pro and OpenPBS (`pro`) and Torque (`torque`), and what they share."""
