"""Measuring the time for which the process was suspended, by SIGSTOP, a cgroup freezer or a paused virtual machine."""

import functools
import threading
import time

HEARTBEAT_SECONDS = 0.1
MIN_SUSPENSION_SECONDS = 1.0


class SuspensionMonitor:
    """A thread records a heartbeat. A gap between two in which the process used no CPU either is a suspension."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._suspended_seconds = 0.0
        self._last_heartbeat = (time.monotonic(), time.process_time())
        threading.Thread(target=self._run_heartbeat, name="heartbeat", daemon=True).start()

    def get_suspended_seconds(self) -> float:
        """This is a heartbeat too, so a caller that wakes before the thread does sees the suspension."""
        with self._lock:
            wall_time, cpu_time = self._last_heartbeat
            self._last_heartbeat = time.monotonic(), time.process_time()
            idle_seconds = (self._last_heartbeat[0] - wall_time) - (self._last_heartbeat[1] - cpu_time)
            if idle_seconds > MIN_SUSPENSION_SECONDS:
                self._suspended_seconds += idle_seconds
            return self._suspended_seconds

    def _run_heartbeat(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            self.get_suspended_seconds()


@functools.cache
def get_suspension_monitor(process_id: int) -> SuspensionMonitor:
    """One for each process, since a thread does not survive a fork."""
    return SuspensionMonitor()
