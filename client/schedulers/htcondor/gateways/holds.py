"""Which holds of a glidein in the grid universe are tried again.

A release makes HTCondor submit a job anew if the gateway has lost it, or run it anew if the gateway
holds it. So only a glidein that the gateway has never taken is released. The client removes others.
"""

RETRIES = 3  # after 1, 2 and 4 minutes

PERIODIC_RELEASE = (
    "HoldReasonCode isnt 1 && LastRemoteStatusUpdate is undefined"
    f" && NumSystemHolds <= {RETRIES}"
    " && time() - EnteredCurrentStatus >= 30 * pow(2, NumSystemHolds)"
)
