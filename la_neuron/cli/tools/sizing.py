"""The part of `plan` that turns a number of images, or a rate, into instances, hours and dollars. All are estimates."""

import argparse
import math
import re
from dataclasses import dataclass

from la_neuron.cli.options import given
from la_neuron.cli.tables import table
from la_neuron.core.errors import SettingsError
from la_neuron.core.validation import suggestion
from la_neuron.engine.artifact.manifest import Build
from la_neuron.engine.hardware import HOURS_PER_MONTH, INSTANCES, PRICES_DATED, Instance
from la_neuron.sagemaker.recipe import DEFAULT_INSTANCES, ENDPOINT_INSTANCES

SECONDS_PER_HOUR = 3600
DEFAULT_HOURS = 24
SMALLEST, LARGEST = 1e-6, 1e15
MULTIPLES = {"": 1, "k": 1e3, "thousand": 1e3, "m": 1e6, "million": 1e6, "b": 1e9, "billion": 1e9}
SECONDS_IN = {
    **dict.fromkeys(("s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), SECONDS_PER_HOUR),
    **dict.fromkeys(("d", "day"), 24 * SECONDS_PER_HOUR),
}
# A comma must group thousands: 2,5 may be meant as 2.5, and must not be read as 25.
_NUMBER = re.compile(r"((?:[1-9]\d{0,2}(?:[,_ ]\d{3})+|\d*)(?:\.\d+)?(?:e[+-]?\d+)?) ?([a-z]*)", re.ASCII)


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


def add_sizing_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("instances, hours and dollars, as estimates")
    group.add_argument("--images", type=_count, metavar="N", help="the size of a job, such as 5,000,000 or 5M")
    group.add_argument(
        "--hours", type=_hours, metavar="H", help=f"the hours in which that job must finish (default {DEFAULT_HOURS})"
    )
    group.add_argument(
        "--rate",
        type=_rate,
        metavar="R",
        help="the traffic that a service must take, in images a second or like 600/min or 2M/day",
    )
    group.add_argument(
        "--throughput", type=_rate, metavar="R", help="images a second that you measured on one replica, as with bench"
    )
    group.add_argument(
        "--price",
        type=_price,
        action="append",
        metavar="INSTANCE=DOLLARS",
        help="your own price for an hour, such as inf2.xlarge=0.30 or ml.inf2.8xlarge=2.50; may be repeated",
    )


def _number(text: str) -> float:
    match = _NUMBER.fullmatch(text.strip().lower())
    if match and match[2] in MULTIPLES and match[1][:1] not in ("", "e"):
        value = float(re.sub("[,_ ]", "", match[1])) * MULTIPLES[match[2]]
        if SMALLEST <= value <= LARGEST:
            return value
    raise argparse.ArgumentTypeError(
        f"give a number from {SMALLEST:g} to {LARGEST:g}, written like 2.5, 5,000,000, 5e6 or 5M, not {text!r:.40}"
    )


def _count(text: str) -> int:
    value = round(_number(text), 6)
    if not value.is_integer():
        raise argparse.ArgumentTypeError(f"give a whole number of images, not {text!r:.40}")
    return int(value)


def _hours(text: str) -> float:
    if text.strip()[-1:].isalpha():  # the m of 30m would be read as a million
        raise argparse.ArgumentTypeError(f"give the hours as a plain number, such as 12 or 0.5, not {text!r:.40}")
    return _number(text)


def _rate(text: str) -> float:
    amount, slash, unit = text.partition("/")
    if (seconds := SECONDS_IN.get(unit.strip().lower() if slash else "s")) is None:
        raise argparse.ArgumentTypeError(f"a rate is written like 50, 600/min, 9k/hour or 2M/day, not {text!r:.40}")
    return _number(amount) / seconds


def _price(text: str) -> tuple[str, float]:
    name, equals, dollars = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"name the instance too, as in inf2.xlarge=0.30, not {text!r:.40}")
    if name not in (known := [*INSTANCES, *ENDPOINT_INSTANCES]):
        raise argparse.ArgumentTypeError(f"{name!r:.40} is no Neuron instance: {suggestion(name, known)}")
    return name, _number(dollars.removeprefix("$"))


def given_workloads(arguments: argparse.Namespace) -> list[Workload]:
    workloads = [Workload(arguments.rate)] if arguments.rate else []
    if arguments.images:
        seconds = (arguments.hours or DEFAULT_HOURS) * SECONDS_PER_HOUR
        workloads.insert(0, Workload(arguments.images / seconds, arguments.images))
    elif arguments.hours:
        raise SettingsError("--hours is the time allowed for a job, so give --images too")
    if not workloads and (stray := given(arguments, "throughput", "price")):
        raise SettingsError(f"--{next(iter(stray))} is for sizing a job or a service, so give --images or --rate too")
    return workloads


def print_sizing(arguments: argparse.Namespace, build: Build, estimated_rate: float) -> None:
    """`estimated_rate` is one replica's images a second."""
    rate, prices = arguments.throughput or estimated_rate, dict(arguments.price or [])
    fitting = {
        name: instance
        for name, instance in (INSTANCES | ENDPOINT_INSTANCES).items()
        if instance.chip == build.target and instance.cores >= build.tensor_parallel
    }
    if unfit := [name for name in prices if name not in fitting]:
        raise SettingsError(f"--price names {unfit[0]}, which cannot run this build. Choose from {', '.join(fitting)}")

    def fleet(name: str, instance: Instance, workload: Workload) -> Fleet:
        listed = instance.dollars_per_hour if name in INSTANCES else instance.sagemaker_dollars_per_hour
        replicas = instance.cores // build.tensor_parallel
        return Fleet(name, instance, prices.get(name, listed), rate * replicas, workload)

    default = DEFAULT_INSTANCES[build.target]
    for workload in given_workloads(arguments):
        fleets = {name: fleet(name, instance, workload) for name, instance in fitting.items()}
        on_ec2 = cheapest([each for name, each in fleets.items() if name in INSTANCES])
        on_sagemaker = cheapest([each for name, each in fleets.items() if name in ENDPOINT_INSTANCES])
        shown = {f"EC2 {on_ec2.name} ({'cheapest' if on_ec2.price else 'smallest'})": on_ec2}
        if default in fleets:
            shown[f"SageMaker {default} (deploy's default)"] = fleets[default]
        if default not in fleets or (on_sagemaker.dollars or 0) < (fleets[default].dollars or 0):
            shown[f"SageMaker {on_sagemaker.name} (with --instance)"] = on_sagemaker
        shown |= {name: fleets[name] for name in prices if fleets[name] not in shown.values()}
        print(_job_table(shown, workload) if workload.images else _service_table(shown, workload))
    source = "as you gave it" if arguments.throughput else "the slow end above. --throughput takes a measured figure"
    print(
        f"\nOne replica is taken to do {_figure(rate)} images a second, {source}.\n"
        f"Prices{' other than your own' if prices else ''} are on-demand ones of {PRICES_DATED} or undated, and differ "
        "by region.\n--price takes today's, or a spot price. Starting up, storage and S3's requests are not counted."
    )


def _job_table(fleets: dict[str, Fleet], job: Workload) -> str:
    rows = [
        [
            title,
            f"{fleet.count:,}",
            _figure(max(0.01, round(fleet.hours, 2))),
            _dollars(fleet.price),
            _dollars(fleet.dollars),
        ]
        for title, fleet in fleets.items()
    ]
    hours = (job.images or 0) / job.rate / SECONDS_PER_HOUR
    header = ["", "instances", "hours", "$ an instance-hour", "$ in all"]
    return f"\nEstimate for {job.images:,} images within {_figure(hours)} h:\n\n{table(header, rows)}"


def _service_table(fleets: dict[str, Fleet], service: Workload) -> str:
    rows = [
        [
            title,
            f"{fleet.count:,}",
            f"{fleet.load:.0%}",
            *map(_dollars, (fleet.price, fleet.dollars, fleet.dollars and fleet.dollars * HOURS_PER_MONTH)),
        ]
        for title, fleet in fleets.items()
    ]
    header = ["", "instances", "load", "$ an instance-hour", "$ an hour", "$ a month"]
    title = f"Estimate for {_figure(service.rate)} images a second. Requests queue near full load, so give your peak"
    return f"\n{title}:\n\n{table(header, rows)}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _dollars(amount: float | None) -> str:
    return "no price" if amount is None else f"{amount:,.0f}" if amount >= 100 else f"{amount:.2f}"
