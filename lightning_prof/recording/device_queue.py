"""Works out how far the device is behind the host, and so which of the host's time had queued work to hide behind."""

from typing import NamedTuple


class Exposure(NamedTuple):
    """Two rows, with seconds by phase."""

    exposed: list[float]  # host time after the device had finished all that earlier phases gave it
    backlog: list[float]  # the work that was still queued where such time ended


class Lag:
    """The time from an event's recording until the device reaches it.

    Events give only differences of device time, so the lag is carried from one to the next. The two clocks drift apart,
    which each query corrects: it shows that the device had reached an event by some time, or that it had not.
    """

    def __init__(self, recorded_at: float) -> None:
        self._reached_at = recorded_at
        self.not_reached_by = recorded_at

    def advance(self, recorded_at: float, device_s: float, reached_by: float) -> tuple[float, float]:
        """Go on to the next event, and give the exposed time and the backlog of the stretch that it ends."""
        exposed_s = max(recorded_at - self._reached_at, 0.0)
        self._reached_at = min(max(self._reached_at + device_s, recorded_at, self.not_reached_by), reached_by)
        if not exposed_s:
            return 0.0, 0.0
        return min(exposed_s, device_s), max(device_s - exposed_s, 0.0)
