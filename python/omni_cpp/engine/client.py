"""The executor's handle on the work of one request or session."""

from __future__ import annotations

from omni_cpp._native import runtime


class Client(runtime.Client):
    """It also tells of its cancellation, for work that runs outside the executor."""

    is_cancelled = False

    def cancel(self) -> None:
        self.is_cancelled = True
        super().cancel()
