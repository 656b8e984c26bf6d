"""Starts and cancels the glideins of one site. docs/concepts.md defines the terms.

`cycle` is the way in. In each cycle it has the `factory` take these steps:

1. `tracking` updates the `ledger` from the queue and the `logs`. `backoff` counts the failures.
2. `accounting` charges each glidein's time and makes its record, with the `activity` in its log.
3. `supply` describes the site to the server, which answers with an allocation.
4. `planner` cuts that allocation down to what `limits`, `budgets` and `backoff` allow.
5. The factory cancels and submits. `worker` holds what a glidein then runs on its node.
6. `problems` says what keeps glideins from starting. `stop` holds the admin's commands.

The code keeps these safety rules:

- It changes only jobs that belong to the client's account and that `pool` knows as its own.
- A submission is saved in the ledger before the scheduler is called, so it counts against the
  caps even if the client crashes or the call times out.
- The site's caps and size limits are checked here, whatever the server grants.
- An allocation is used only once, and nothing is submitted after it has expired.
- Cancelling surplus never ends a running glidein. Only `glideway stop` and an overrun walltime do.
"""
