"""Running scenario after scenario from a seed, and shrinking the first that fails."""

import gc
import random
from collections import Counter

from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis.database import InMemoryExampleDatabase

from simulation.loop import Violation
from simulation.run import Simulation
from simulation.strategies import SCENARIOS

_BYTES = 16_000  # more than the largest scenario draws


def next_seed(seed):
    return random.Random(seed).getrandbits(48)


class Search:
    """A seed gives bytes, and Hypothesis makes a scenario of those. So one seed is one scenario."""

    def __init__(self):
        self.counts = Counter()
        self.failure = None  # the last simulation that failed

        @settings(
            database=InMemoryExampleDatabase(),
            phases=[Phase.reuse, Phase.shrink],
            derandomize=False,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
        )
        @given(SCENARIOS)
        def simulate(scenario):
            simulation = Simulation(scenario)
            try:
                self.counts += simulation.run()
            except Violation:
                self.failure = simulation
                raise
            self.counts["scenarios"] += 1

        self._simulate = simulate
        gc.freeze()  # or each collection would go through all that is imported

    def passes(self, seed):
        try:
            self._simulate.hypothesis.fuzz_one_input(random.Random(seed).randbytes(_BYTES))
        except Violation:
            return False
        return True

    def shrink(self):
        """Hypothesis runs the shortest case last, so that is left in `failure`."""
        try:
            self._simulate()
        except Violation:
            return
