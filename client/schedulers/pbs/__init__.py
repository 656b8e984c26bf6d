"""The PBS family: PBS Pro and OpenPBS in `pro`, Torque in `torque`, and what they share."""
