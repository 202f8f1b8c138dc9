"""Stop requests: Ctrl-C, and the signals with which Slurm and other schedulers preempt a job."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

LAUNCHER_POLL_SECONDS = 0.2


@contextmanager
def defer_stop_signals() -> Iterator[threading.Event]:
    """Make the signals only set the yielded event, so that the caller can stop in a consistent state."""
    stop_event = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()  # only it can install handlers
    codes = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1) if is_main_thread else ()
    previous_handlers = {code: signal.signal(code, lambda *_: stop_event.set()) for code in codes}
    try:
        yield stop_event
    finally:
        for code, handler in previous_handlers.items():
            signal.signal(code, handler)


def stop_when_launcher_exits() -> None:
    """torchrun starts each rank in its own session, so a rank outlives a launcher that a signal has killed."""
    launcher_pid = os.getppid()

    def watch_launcher() -> None:
        while os.getppid() == launcher_pid:
            time.sleep(LAUNCHER_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=watch_launcher, name="launcher-watch", daemon=True).start()
