"""Estimates the time that workers wait for their network in an update.

Gradients enter a queue as the plan makes them, and the link empties it at a steady rate. The step
waits when the queue is fuller than the buffers. Linear in the plan.
"""

from snugfit.graph import operations as ops
from snugfit.planner.plan import Plan

# The share of an Ethernet's rate that TCP leaves for data.
_PAYLOAD_SHARE = 0.95
# The time to fill and empty the buffers, and for the owners' updates, which are in no plan.
_HANDLING_SECONDS_PER_BYTE = 1e-9


def waiting_seconds(plan: Plan, bytes_per_second: float) -> float:
    """The wait in one update, if each worker both sends and receives at this rate at once."""
    if (sharing := plan.sharing) is None:
        return 0.0
    rate, workers = bytes_per_second * _PAYLOAD_SHARE, sharing.workers
    # A sum goes round a ring, and its parts then go to the owner.
    summing_rate = rate / (2 * (workers - 1) / workers)
    queued_bytes = waited = sent_bytes = 0.0
    for step in plan.steps:
        queued_bytes = max(queued_bytes - step.cost.seconds * summing_rate, 0)
        if step.operation.name in (ops.SEND, ops.ACCUMULATE):
            sent_bytes += (nbytes := step.operation.args[2].nbytes)
            waited += max(queued_bytes + nbytes - sharing.in_flight_bytes, 0) / summing_rate
            queued_bytes = min(queued_bytes + nbytes, sharing.in_flight_bytes)
    waited += (queued_bytes + max(sharing.trained_bytes - sent_bytes, 0)) / summing_rate
    # Each owner then sends its weights to every other, while it receives theirs.
    owned_bytes, trained_bytes = sharing.owned_bytes, sharing.trained_bytes
    waited += max(owned_bytes * (workers - 1), trained_bytes - owned_bytes) / rate
    return waited + trained_bytes * _HANDLING_SECONDS_PER_BYTE
