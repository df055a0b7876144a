"""The one way in for the time of day, randomness and threads, so that a simulator can own them.

Durations and timers come from the event loop's own clock.
"""

import random
import sys
import time
import uuid
from concurrent.futures import Executor, ThreadPoolExecutor


class World:
    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000

    def new_id(self) -> str:
        return str(uuid.uuid4())

    def uniform(self, low: float, high: float) -> float:
        return random.uniform(low, high)

    def thread_pool(self) -> Executor:
        """One that never queues. The router bounds how many tools run at once."""
        return ThreadPoolExecutor(sys.maxsize, "olane-tool")


current = World()


def now_ms() -> int:
    """Milliseconds since 1970."""
    return current.now_ms()
