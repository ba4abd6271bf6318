"""Defers Ctrl-C and SIGTERM to the end of a step."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
    """Turns the first Ctrl-C or SIGTERM into an event. A second one goes to the previous handler."""
    interrupted = threading.Event()
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.getsignal(number) for number in signals}

    def record_signal(number: int, _: object) -> None:
        interrupted.set()
        signal.signal(number, previous_handlers[signal.Signals(number)])

    for number in previous_handlers:
        signal.signal(number, record_signal)
    try:
        yield interrupted
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
