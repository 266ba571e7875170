"""`plan --images` and `plan --rate`."""

import re

import pytest

from la_neuron.cli.tools.sizing import Fleet, Workload
from la_neuron.sagemaker.recipe import DEFAULT_INSTANCES


@pytest.fixture
def plan(cli):
    def run(*flags):
        status, printed, errors = cli("plan", "--quick", *flags)
        assert status == 0, errors
        return printed

    return run


def rows(printed):
    sizing = printed[printed.index("Estimate for") :]
    return {
        title: cells for title, *cells in (re.split(r"  +", line) for line in sizing.splitlines()) if title and cells
    }


def test_a_job_is_sized_for_ec2_and_for_what_deploy_chooses(plan):
    """3.6 million images at 10 a second are 100 instance-hours."""
    assert rows(plan("--images", "3.6M", "--throughput", 10)) == {
        "EC2 inf2.xlarge (cheapest)": ["5", "20", "0.76", "76.00"],
        "SageMaker ml.inf2.8xlarge (deploy's default)": ["5", "20", "2.36", "236"],
        "SageMaker ml.inf2.xlarge (with --instance)": ["5", "20", "0.99", "99.00"],
    }
    hurried = rows(plan("--images", "3.6M", "--throughput", 10, "--hours", 2))
    assert hurried["EC2 inf2.xlarge (cheapest)"] == ["50", "2", "0.76", "76.00"]


def test_a_rate_is_sized_in_whole_instances_at_the_users_own_price(plan):
    flags = ["--rate", "1500/min", "--throughput", 10]
    assert rows(plan(*flags))["EC2 inf2.xlarge (cheapest)"] == ["3", "83%", "0.76", "2.28", "1,664"]
    priced = rows(plan(*flags, "--price", "inf2.24xlarge=2", "--price", "ml.inf2.8xlarge=$3"))
    assert priced["EC2 inf2.24xlarge (cheapest)"] == ["1", "42%", "2.00", "2.00", "1,460"]
    assert priced["SageMaker ml.inf2.8xlarge (deploy's default)"] == ["3", "83%", "3.00", "9.00", "6,570"]
    assert Fleet("", None, None, 0.7, Workload(2.1)).count == 3


def test_unmeasured_it_plans_on_the_slow_end_and_says_so(plan):
    printed = plan("--images", "1M")
    hourly = int(re.search(r"^inf2.xlarge .* to .* to ([\d,]+) .* to ", printed, re.MULTILINE)[1].replace(",", ""))
    instances, hours, *_ = rows(printed)["EC2 inf2.xlarge (cheapest)"]
    assert int(instances) * float(hours) == pytest.approx(1e6 / hourly, rel=0.01)
    assert "Estimate for 1,000,000 images" in printed and "January 2025" in printed


def test_only_instances_that_fit_are_offered_and_no_price_is_made_up(plan, monkeypatch):
    assert list(rows(plan("--rate", 1, "--tp", 4))) == [
        "EC2 inf2.24xlarge (cheapest)",
        "SageMaker ml.inf2.24xlarge (with --instance)",
    ]
    assert [cells[2:] for cells in rows(plan("--images", "1M", "--target", "trn2")).values()] == [["no price"] * 2] * 2
    monkeypatch.setitem(DEFAULT_INSTANCES, "inf2", "ml.inf2.xlarge")
    assert list(rows(plan("--rate", 1)))[1:] == ["SageMaker ml.inf2.xlarge (deploy's default)"]


@pytest.mark.parametrize("written", ["5000000", "5,000,000", "5_000_000", "5e6", "5M", "5000k", ".005B", "5 million"])
def test_numbers_are_read_as_people_write_them(written, plan):
    assert "5,000,000 images" in plan("--images", written)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *(
            ([f"--images={text}"], "give a number")
            for text in ("0", "-5", "nan", "inf", "1e999", "2,5", "5x", "", "e6")
        ),
        (["--images", "2.5"], "whole number"),
        (["--images", "5M", "--hours", "30m"], "such as 12 or 0.5"),
        (["--rate", "5/week"], "600/min"),
        (["--rate", "5", "--hours", "2"], "give --images too"),
        (["--throughput", "5"], "give --images or --rate"),
        (["--rate", "5", "--target", "cpu"], "give --target inf2"),
        (["--rate", "5", "--price", "0.3"], "name the instance"),
        (["--rate", "5", "--price", "inf2.xlarg=1"], "did you mean 'inf2.xlarge'"),
        (["--rate", "5", "--price", "trn1.2xlarge=1"], "cannot run this build"),
    ],
)
def test_what_cannot_be_sized_is_refused(flags, message, cli):
    status, _, errors = cli("plan", "--quick", *flags)
    assert status and message in errors
