"""Runs sessions together, and counts the passes that they share."""

import threading
from concurrent.futures import ThreadPoolExecutor

from omni_cpp._native import runtime


def together(count, job):
    """job(index, meet) on a thread each. `meet` waits for all the others."""
    barrier = threading.Barrier(count, timeout=120)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda index: job(index, barrier.wait), range(count)))


class Counts:
    """Of what the model's executor has run since this was made."""

    def __init__(self, model):
        self.native, self.before = model._native, model._native.totals

    def of(self, field, *stages):
        totals = zip(runtime.STAGES, self.native.totals, self.before, strict=True)
        chosen = [(now, before) for stage, now, before in totals if stage in stages or not stages]
        return sum(getattr(now, field) - getattr(before, field) for now, before in chosen)

    def shared_steps(self, *stages):
        return self.of("steps", *stages) - self.of("passes", *stages)
