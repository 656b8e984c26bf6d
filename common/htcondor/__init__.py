"""What the client and the server share of HTCondor.

`values` and `queries` load HTCondor's bindings, so only child processes import them.
"""
