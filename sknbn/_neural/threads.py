"""torch's thread count and gradient mode during training."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

import torch

MAX_SINGLE_THREAD_STATES = 1024

# One entry for each running fit. A new thread inherits the count that was set last, so
# a fit that starts during another must restore the first one's count, and not 1.
_original_counts: list[int] = []
_lock = Lock()


@contextmanager
def configure_torch(n_states: int) -> Iterator[None]:
    """Enable gradients, and use one thread if the network has few states.

    Short kernels gain nothing from more threads. On a busy machine each would wait for
    all threads to be scheduled, which makes training tens of times slower.
    """
    with _lock:
        count = (_original_counts or [torch.get_num_threads()])[0]
        _original_counts.append(count)
        torch.set_num_threads(1 if n_states <= MAX_SINGLE_THREAD_STATES else count)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        with _lock:
            torch.set_num_threads(_original_counts.pop())
