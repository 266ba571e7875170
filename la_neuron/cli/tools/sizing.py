"""How many instances a job or a steady rate of images needs, and what they cost. Every figure is an estimate."""

import math
from dataclasses import dataclass

from la_neuron.engine.hardware import Instance

SECONDS_PER_HOUR = 3600


@dataclass(frozen=True)
class Workload:
    rate: float  # images a second that the instances must keep up with
    images: int | None = None  # None for a service, which never finishes


@dataclass(frozen=True)
class Fleet:
    """The fewest instances of one type that keep up with a workload."""

    name: str
    instance: Instance
    price: float | None  # of one instance for an hour
    rate_each: float  # images a second on one instance
    workload: Workload

    @property
    def count(self) -> int:
        return max(1, math.ceil(round(self.workload.rate / self.rate_each, 9)))  # 2.1 / 0.7 needs three, not four

    @property
    def load(self) -> float:
        return self.workload.rate / (self.count * self.rate_each)

    @property
    def hours(self) -> float:
        """That a job takes with every instance busy. A service is priced by the hour."""
        images = self.workload.images
        return 1 if images is None else images / (self.count * self.rate_each) / SECONDS_PER_HOUR

    @property
    def dollars(self) -> float | None:
        return None if self.price is None else self.price * self.count * self.hours


def cheapest(fleets: list[Fleet]) -> Fleet:
    """Where no price is known, the one with the smallest instances."""
    return min(fleets, key=lambda fleet: (math.inf if fleet.dollars is None else fleet.dollars, fleet.instance.cores))
