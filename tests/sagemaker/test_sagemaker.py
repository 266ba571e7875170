"""`la-neuron sagemaker`, against moto and botocore's Stubber."""

import json
import shlex
import signal
import time
from datetime import datetime, timezone

import pytest
from botocore.exceptions import EndpointConnectionError
from botocore.stub import ANY, Stubber
from moto.ecr.models import ecr_backends

from la_neuron import ImageError, __version__
from la_neuron.client import Client
from la_neuron.core.aws import S3Place
from la_neuron.engine.checkpoint.source import LICENCE_NOTICE
from la_neuron.sagemaker import endpoint, images, revisions
from la_neuron.sagemaker.aws import Aws
from la_neuron.sagemaker.logs import log_tail
from tests.support.account import (
    CONTROLS,
    IMAGE,
    KEY,
    NEWER_IMAGE,
    REPOSITORY,
    ROLE,
    TAGS,
    VPC,
    neuron_artifact,
    refusal,
    tags_in,
    violations,
)
from tests.support.front import front_of
from tests.support.recorded import SAMPLE

TO_ZERO = ("--async", "--min-instances", 0, "--max-instances", 3)
LONG_AGO = datetime(2020, 1, 1, tzinfo=timezone.utc)


@pytest.fixture
def sagemaker(cli, account, tmp_path):
    def run(action, *flags, name="finder", at=None, **artifact):
        folder = [at or neuron_artifact(tmp_path / "artifact", **artifact)] if action in ("deploy", "update") else []
        required = ["--image", IMAGE, "--role", ROLE, "--s3", "s3://bucket/models/"] if action == "deploy" else []
        status, out, errors = cli("sagemaker", action, name, *folder, *required, *flags)
        return status, out + errors

    return run


def test_deploy_update_rollback_and_delete(sagemaker, account):
    status, said = sagemaker("deploy", "--max-instances", 3, "--env", "LA_NEURON_DEADLINE=30")
    assert status == 0 and said.index(LICENCE_NOTICE) < said.index("Uploading") and "$7.08 an hour" in said
    first, container = account.serving("finder"), account.sent("CreateModel")[0]["PrimaryContainer"]
    place = S3Place.parse(container["ModelDataSource"]["S3DataSource"]["S3Uri"])
    assert container["Image"].startswith(f"{REPOSITORY}@sha256:")
    assert container["ModelDataSource"]["S3DataSource"]["S3Uri"] == f"{place}/"
    files = ["graphs/model.pt", "manifest.json", "weights/rank0.safetensors"]
    assert account.inventory()["objects"] == [f"{place.key}/{name}" for name in files]
    assert account.sent("PutScalingPolicy")[0]["TargetTrackingScalingPolicyConfiguration"]["TargetValue"] == 6

    assert sagemaker("update", weights="two")[0] == 0
    second, updated = account.serving("finder"), account.sent("CreateModel")[1]["PrimaryContainer"]
    assert second != first and updated["ModelDataSource"] != container["ModelDataSource"]
    assert (updated["Image"], updated["Environment"]) == (container["Image"], {"LA_NEURON_DEADLINE": "30"})
    assert account.s3.get_object(**(place / files[2]).keywords)["Body"].read() == b"one"
    assert account.inventory()["scaling"] == [(1, 3)] and "DeregisterScalableTarget" not in account.changes
    assert account.sent("UpdateEndpoint")[0]["RetainAllVariantProperties"]
    said = sagemaker("status", "--logs")[1]
    assert all(words in said for words in ("InService", "1 to 3 instances", f"rolls back to {first}", "wrote nothing"))

    assert sagemaker("rollback")[0] == 0 and account.serving("finder") == first
    assert "nothing to roll back to" in sagemaker("rollback")[1]
    assert "already exists" in sagemaker("deploy")[1]
    assert sagemaker("delete")[0] == 0 and account.inventory() == {}
    assert "there is no endpoint finder" in sagemaker("delete")[1]


def test_the_longest_name_on_trainium(sagemaker, account):
    name = "a" * 41 + "-" + "b" * 21
    assert sagemaker("deploy", *TO_ZERO, name=name, target="trn1")[0] == 0
    assert account.sent("CreateEndpointConfig")[0]["ProductionVariants"][0]["InstanceType"] == "ml.trn1.2xlarge"
    assert sagemaker("delete", name=name)[0] == 0 and account.inventory() == {}


def test_trainium2_has_a_default_instance_and_no_price(sagemaker):
    status, said = sagemaker("deploy", "--dry-run", target="trn2", tensor_parallel=4)
    assert status == 0 and "1 × ml.trn2.48xlarge: see SageMaker's price list" in said


@pytest.mark.parametrize(("release", "formats"), [("0.1.0", []), ("0.2.0", [2]), (__version__, [2, 3])])
def test_an_image_deploys_the_formats_that_its_release_runs(sagemaker, release, formats):
    flags = ["deploy", "--dry-run", "--image", f"{REPOSITORY}:la-neuron-{release}-sdk2.28.0"]
    assert [each for each in (1, 2, 3) if sagemaker(*flags, format_version=each)[0] == 0] == formats


def test_a_dry_run_prints_the_calls_and_changes_nothing(sagemaker, account):
    status, said = sagemaker("deploy", "--dry-run", "--instance", "inf2.24xlarge", *TO_ZERO)
    assert (status, account.calls) == (0, []) and "up to 3 × ml.inf2.24xlarge: an estimated $23.37 an hour" in said
    printed = dict(line.split(" ", 1) for line in said.splitlines() if ' {"' in line)
    config = json.loads(printed["sagemaker.create_endpoint_config"])
    assert config["AsyncInferenceConfig"]["ClientConfig"] == {"MaxConcurrentInvocationsPerInstance": 6 * 8}
    sagemaker("deploy", "--instance", "inf2.24xlarge", *TO_ZERO)
    made = {name.lower() for name in account.changes} - {"putobject"}
    assert {call.partition(".")[2].replace("_", "") for call in printed} - {"uploadfile"} == made
    sagemaker("update", weights="two")
    account.calls.clear()
    for action, call in {"update": "update_endpoint", "rollback": "update_endpoint", "delete": "delete_model"}.items():
        assert f"sagemaker.{call} " in sagemaker(action, "--dry-run")[1]
    assert account.changes == []


@pytest.mark.parametrize(
    ("flags", "artifact", "words"),
    [
        (["--instance", "ml.trn1.2xlarge"], {}, "needs 2 inf2 cores. Use ml.inf2.xlarge or"),
        ([], {"tensor_parallel": 8}, "Use ml.inf2.24xlarge or ml.inf2.48xlarge"),
        (["--instance", "ml.g5.xlarge"], {}, "not a Neuron instance"),
        ([], {"target": "cpu"}, "--target inf2"),
        ([], {"sdk": "other"}, "no known Neuron SDK"),
        (["--image", NEWER_IMAGE], {}, "holds Neuron SDK 2.31.1, and the artifact was compiled with SDK 2.28.0"),
        (["--image", f"{REPOSITORY}:2.9.0-neuronx-py312-sdk2.28.0-ubuntu24.04"], {}, "has no tag like"),
        (["--image", f"{REPOSITORY}:la-neuron-9-sdk2.28.0"], {}, "there is no image"),
        (["--image", f"{REPOSITORY}:la-neuron-0.1.0-sdk2.28.0"], {}, "cannot read this artifact's format"),
        ([], {"format_version": 1}, "Migrate it"),
        (["--instance", "ml.trn2.3xlarge"], {"target": "trn2"}, "not a Neuron instance"),
        (["--image", "la-neuron:latest"], {}, "should be in your ECR"),
        (["--region", "eu-west-1"], {}, "Push the image to eu-west-1"),
        (["--region", "eu-west-1", "--image", IMAGE.replace("us-east-1", "eu-west-1")], {}, "bucket is in us-east-1"),
        (["--s3", "s3://absent"], {}, "there is no bucket"),
        (["--role", "admin"], {}, "should be an ARN"),
        (["--min-instances", 0], {}, "add --async"),
        (["--env", "LA_NEURON_DEADLINE=soon"], {}, "deadline"),
        (["--env", "LA_NEURON_API_KEY=k"], {}, "controls access with IAM"),
        (["--env", "A=" + "b" * 1025], {}, "1,024 bytes"),
        (["--subnets", "subnet-0a,subnet-0b"], {}, "both --subnets and --security-groups"),
        (["--subnets", "subnet-0a", "--security-groups", "sg-0c"], {}, "two subnets or more"),
        (["--subnets", "vpc-0a", "--security-groups", "sg-0c"], {}, "ids like subnet-"),
        (["--kms-key", KEY.replace("us-east-1", "eu-west-1")], {}, "key is in eu-west-1"),
        (["--kms-key", ""], {}, "its ARN, its id or alias/NAME"),
        (["--tag", "la-neuron:endpoint=other"], {}, "is reserved"),
        (["--tag", "team=a,b"], {}, "letters, digits, spaces"),
        ([], {"at": "s3://bucket/nothing"}, "s3://bucket/nothing has no manifest.json"),
        ([], {"name": "la_neuron"}, "no hyphen at either end"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mismatch_is_refused_before_anything_is_made(sagemaker, account, flags, artifact, words):
    status, said = sagemaker("deploy", *flags, **artifact)
    assert (status, account.changes) == (1, []) and words in said


def test_an_update_to_another_sdk_needs_its_image(sagemaker, account):
    sagemaker("deploy")
    assert "holds Neuron SDK 2.28.0" in sagemaker("update", sdk="2.31.1")[1]
    status, said = sagemaker("update", "--image", NEWER_IMAGE, sdk="2.31.1")
    assert status == 0 and "warning: Neuron SDK 2.31.1 has runtime 2.33.10.0, which may not start" in said


def test_an_oci_manifest_is_refused_before_the_upload(sagemaker, account):
    account.push(f"{IMAGE}-oci", "application/vnd.oci.image.manifest.v1+json")
    status, said = sagemaker("deploy", "--image", f"{IMAGE}-oci")
    assert (status, account.changes) == (1, []) and "vnd.oci.image.manifest.v1+json" in said


def test_an_update_outlives_a_push_that_took_its_images_tag(sagemaker, account):
    sagemaker("deploy")
    image, aws = account.sent("CreateModel")[0]["PrimaryContainer"]["Image"], Aws()
    ecr_backends["123456789012"]["us-east-1"].repositories["la-neuron"].images[0].image_tags = []  # as ECR leaves it
    assert not images.describe(aws, image).get("imageTags")
    assert "holds Neuron SDK 2.28.0" in sagemaker("update", sdk="2.31.1")[1]
    assert sagemaker("update", weights="two")[0] == 0
    assert account.sent("CreateModel")[1]["PrimaryContainer"]["Image"] == image


def test_a_deploy_outlasts_eventual_consistency_and_failed_polls(sagemaker, account):
    late = refusal("ValidationException", "Could not find endpoint configuration")
    outage = [EndpointConnectionError(endpoint_url=""), refusal("ThrottlingException"), refusal("Other", status=503)]
    account.before = {
        "CreateEndpointConfig": [refusal("ValidationException", "Could not find model")],
        "CreateEndpoint": [late, late],
        "DescribeEndpoint": [None, *outage],
        "PutScalingPolicy": [refusal("ObjectNotFoundException")],
        "UpdateEndpoint": [late],
    }
    status, said = sagemaker("deploy", "--max-instances", 2)
    assert status == 0 and "warning" not in said and sagemaker("update", weights="two")[0] == 0
    assert not any(account.before.values()) and not any(name.startswith("Delete") for name in account.changes)


def test_a_poll_that_is_refused_removes_nothing(sagemaker, account):
    account.before = {"DescribeEndpoint": [None, refusal("ExpiredTokenException", "expired")]}
    status, said = sagemaker("deploy")
    assert status == 1 and "Nothing was stopped or removed" in said and "sagemaker delete finder" in said
    assert account.inventory().keys() == {"endpoints", "configs", "models", "objects"}


def test_refused_autoscaling_keeps_the_endpoint_awake_and_scale_finishes_it(sagemaker, account, cli):
    account.denied = {"PutMetricAlarm"}
    status, said = sagemaker("deploy", *TO_ZERO)
    assert status == 1 and "in service and billing" in said
    assert account.inventory()["endpoints"] == ["finder"] and "scaling" not in account.inventory()
    account.denied = set()
    assert cli(*shlex.split(said.rpartition("la-neuron ")[2]))[0] == 0
    assert (account.inventory()["scaling"], account.inventory()["alarms"]) == ([(0, 3)], ["la-neuron-wake-finder"])


def test_scale(sagemaker, account):
    sagemaker("deploy", "--async", "--instance", "inf2.24xlarge")
    assert "give --min-instances" in sagemaker("scale")[1]
    assert "--min-instances from 0 to that maximum" in sagemaker("scale", "--min-instances", 3, "--max-instances", 2)[1]
    assert "up to 4 × ml.inf2.24xlarge" in sagemaker("scale", "--max-instances", 4)[1]
    assert account.inventory()["scaling"] == [(1, 4)]
    assert account.sent("PutScalingPolicy")[0]["TargetTrackingScalingPolicyConfiguration"]["TargetValue"] == 36
    account.calls.clear()
    assert sagemaker("scale", "--min-instances", 0)[0] == 0 and account.inventory()["scaling"] == [(0, 4)]
    assert account.changes == ["PutScalingPolicy", "PutMetricAlarm", "RegisterScalableTarget"]  # tracking is untouched
    assert sagemaker("scale", "--min-instances", 6)[0] == 0 and account.inventory()["scaling"] == [(6, 6)]
    assert '"MaxCapacity": 2' in sagemaker("scale", "--max-instances", 2, "--dry-run")[1]
    assert sagemaker("update", weights="two")[0] == 0 and account.inventory()["scaling"] == [(6, 6)]


@pytest.mark.parametrize("kind", [(), TO_ZERO])
def test_the_autoscaling_target_follows_the_slots_unless_it_was_edited(sagemaker, account, kind):
    scaling, key = account.own.client("application-autoscaling"), "TargetTrackingScalingPolicyConfiguration"

    def tracking():
        policies = scaling.describe_scaling_policies(ServiceNamespace="sagemaker")["ScalingPolicies"]
        return next(each for each in policies if key in each)

    def target_after(*command, status=0, **artifact):
        assert sagemaker(*command, **artifact)[0] == status
        return tracking()[key]["TargetValue"]

    assert target_after("deploy", "--max-instances", 3, *kind) == 6
    assert target_after("update", "--instance", "inf2.24xlarge", "--dry-run") == 6
    assert target_after("update", "--instance", "inf2.24xlarge") == 36
    assert target_after("update", tensor_parallel=4) == 18
    assert target_after("update", "--env", "LA_NEURON_REPLICAS=2", tensor_parallel=4) == 12
    assert target_after("rollback") == 18
    account.failure = "no capacity"
    assert target_after("update", "--instance", "inf2.48xlarge", status=1) == 18
    account.failure, policy = None, tracking()
    names = ("PolicyName", "PolicyType", "ServiceNamespace", "ResourceId", "ScalableDimension")
    scaling.put_scaling_policy(**{name: policy[name] for name in names}, **{key: policy[key] | {"TargetValue": 5}})
    assert "Your own autoscaling target, 5, is kept" in sagemaker("update", "--instance", "inf2.48xlarge")[1]
    assert tracking()[key]["TargetValue"] == 5


@pytest.mark.parametrize(("command", "target"), [(["rollback"], 6), (["update", "--instance", "inf2.48xlarge"], 72)])
def test_a_switch_that_outlives_ctrl_c_gets_its_autoscaling_target(sagemaker, account, monkeypatch, command, target):
    sagemaker("deploy", "--max-instances", 3)
    sagemaker("update", "--instance", "inf2.24xlarge")
    before = account.serving("finder")
    monkeypatch.setattr(endpoint, "_await_revision", lambda *_: signal.raise_signal(signal.SIGINT))
    status, said = sagemaker(*command)
    assert status == 130 and account.serving("finder") != before
    assert account.sent("PutScalingPolicy")[-1]["TargetTrackingScalingPolicyConfiguration"]["TargetValue"] == target
    assert f"now serves {account.serving('finder')}" in said


@pytest.mark.parametrize("command", [["rollback"], ["update", "--instance", "inf2.48xlarge"]])
def test_a_second_ctrl_c_ends_a_switch_of_instance_type(sagemaker, monkeypatch, command):
    sagemaker("deploy", "--max-instances", 3)
    sagemaker("update", "--instance", "inf2.24xlarge")
    waits = []
    monkeypatch.setattr(endpoint, "settled", lambda *_: waits.append(1) or signal.raise_signal(signal.SIGINT))
    status, said = sagemaker(*command)
    assert (status, len(waits)) == (130, 2)
    assert "Autoscaling could not be put back" in said and "See where it stands" in said


def test_an_update_at_zero_instances_starts_one(sagemaker, account):
    sagemaker("deploy", *TO_ZERO)
    sagemaker("update", weights="two")
    account.instances = 0
    sagemaker("rollback")
    excluded = [each.get("ExcludeRetainedVariantProperties") for each in account.sent("UpdateEndpoint")]
    assert excluded == [None, [{"VariantPropertyType": "DesiredInstanceCount"}]]


def test_an_update_is_priced_and_started_at_the_endpoints_present_size(sagemaker, account):
    sagemaker("deploy", "--async", "--min-instances", 4)
    sagemaker("scale", "--min-instances", 0, "--max-instances", 2)
    for account.instances, started in [(2, 2), (0, 1)]:
        assert f"Price for {started} × ml.inf2.8xlarge" in sagemaker("update")[1]
        assert account.sent("CreateEndpointConfig")[-1]["ProductionVariants"][0]["InitialInstanceCount"] == started


def test_the_controls_are_kept_across_update_and_rollback(sagemaker, account):
    status, said = sagemaker("deploy", *TO_ZERO, *CONTROLS, target="trn1")
    assert status == 0 and "ml.trn1.2xlarge has local disks" in said
    arn = account.sagemaker.describe_endpoint(EndpointName="finder")["EndpointArn"]
    later = [{"Key": "owner", "Value": "ml"}, {"Key": "aws:cloudformation:stack-name", "Value": "theirs"}]
    account.sagemaker.add_tags(ResourceArn=arn, Tags=later)
    assert sagemaker("update", "--instance", "inf2.xlarge")[0] == 0 and sagemaker("rollback")[0] == 0
    models, configs, grown = account.sent("CreateModel"), account.sent("CreateEndpointConfig"), TAGS | {"owner": "ml"}
    assert [(each["VpcConfig"], each["EnableNetworkIsolation"]) for each in models] == [(VPC, True)] * 2
    assert [each.get("KmsKeyId") for each in configs] == [None, KEY]  # AWS takes none for Trainium's local disks
    assert [each["AsyncInferenceConfig"]["OutputConfig"]["KmsKeyId"] for each in configs] == [KEY] * 2
    assert [each["SSEKMSKeyId"] for each in account.sent("PutObject")] == [KEY] * 6
    assert [*map(tags_in, models)] == [*map(tags_in, configs)] == [TAGS, grown]
    assert tags_in(account.sent("CreateEndpoint")[0]) == tags_in(account.sent("PutMetricAlarm")[0]) == TAGS
    assert [each["Tags"] for each in account.sent("RegisterScalableTarget")] == [TAGS, grown, grown]
    said = sagemaker("status")[1]
    assert all(words in said for words in ("subnet-0a subnet-0b sg-0c", "isolated", KEY, "cost centre=R+D"))


def test_an_artifact_in_s3_is_copied_there_and_never_removed(sagemaker, account, tmp_path):
    weights = "w" * 9 * 2**20  # copied in parts
    first = account.put_folder(neuron_artifact(tmp_path / "1", weights), "models/finder/artifacts/mine")
    second = account.put_folder(neuron_artifact(tmp_path / "2", "two"), "v2")
    before, account.failure = account.inventory(), "no capacity"
    assert sagemaker("deploy", at=second)[0] == 1 and account.inventory() == before
    account.failure = None
    assert sagemaker("deploy", "--kms-key", KEY, at=first)[0] == 0 and sagemaker("update", at=f"{second}/")[0] == 0
    for model, text in zip(account.sent("CreateModel")[1:], (weights, "two"), strict=True):
        copy = account.s3.get_object(**(revisions.place_in(model) / "weights/rank0.safetensors").keywords)
        assert (copy["Body"].read().decode() == text, copy["SSEKMSKeyId"]) == (True, KEY)
    assert sagemaker("delete")[0] == 0 and account.inventory() == before
    assert all(each["Key"].endswith("/manifest.json") for each in account.sent("GetObject"))
    assert account.sent("UploadPartCopy")
    account.s3.put_object(Bucket="bucket", Key="v2/graphs/model.pt", Body=b"cut")
    assert "s3://bucket/v2 is damaged: graphs/model.pt has 3 bytes, not 6" in sagemaker("deploy", at=second)[1]
    account.s3.put_object(Bucket="bucket", Key="v2/manifest.json", Body=b"{")
    assert "s3://bucket/v2/manifest.json is damaged" in sagemaker("deploy", at=second)[1]


def test_a_dry_run_needs_no_artifact_image_or_role(sagemaker, account, cli, tmp_path):
    status, said, _ = cli(
        "sagemaker", "deploy", "finder", tmp_path / "later", "--instance", "trn1.2xlarge", "--dry-run"
    )
    assert (status, account.calls) == (0, []) and "compiled for trn1" in said and "sagemaker.create_endpoint " in said
    assert "does not exist yet" in sagemaker("deploy", "--dry-run", at="s3://bucket/later")[1]
    real = account.put_folder(neuron_artifact(tmp_path / "real", tensor_parallel=8), "real")
    assert "Use ml.inf2.24xlarge" in sagemaker("deploy", "--dry-run", at=real)[1]
    status, _, errors = cli("sagemaker", "deploy", "finder", real, "--role", ROLE)
    assert status == 2 and "required: --image, --s3" in errors
    sagemaker("deploy")
    assert "sagemaker.update_endpoint " in sagemaker("update", "--dry-run", at=tmp_path / "later")[1]


def test_the_log_is_the_containers_and_is_read_past_empty_pages():
    aws, now = Aws(), int(1000 * time.time())
    streams = [{"logStreamName": f"AllTraffic/i-1{end}", "creationTime": now + len(end)} for end in ("/data-log", "")]
    pages = [([], "b/1"), (["last"], "b/2"), ([], "b/3"), (["first"], "b/4"), ([], "b/4")]
    expected = {"logGroupName": ANY, "logStreamName": "AllTraffic/i-1", "limit": ANY}
    with Stubber(aws.client("logs")) as stubber:
        stubber.add_response("describe_log_streams", {"logStreams": streams})
        for lines, token in pages:
            page = {"events": [{"message": line} for line in lines], "nextBackwardToken": token}
            stubber.add_response("get_log_events", page, expected)
            expected = expected | {"nextToken": token}
        assert log_tail(aws, "finder").splitlines()[1:] == ["  first", "  last"]


def test_a_failed_deploy_says_why_and_leaves_nothing(sagemaker, account):
    account.failure = "The primary container did not pass the ping health check"
    status, said = sagemaker("deploy")
    assert status == 1 and account.failure in said and "no driver" in said and "\x1b" not in said
    assert account.inventory() == {}


@pytest.mark.parametrize("denied", ["PutObject", "CreateModel", "CreateEndpointConfig", "CreateEndpoint"])
def test_a_refusal_at_any_step_leaves_nothing(sagemaker, account, denied):
    account.denied = {denied}
    status, said = sagemaker("deploy", *TO_ZERO)
    assert status == 1 and "not authorized" in said and account.inventory() == {}


def test_ctrl_c_while_it_starts_leaves_nothing(sagemaker, account, monkeypatch):
    settled = endpoint.settled

    def interrupted(*_):
        monkeypatch.setattr(endpoint, "settled", settled)
        raise KeyboardInterrupt

    monkeypatch.setattr(endpoint, "settled", interrupted)
    assert sagemaker("deploy")[0] == 130 and "DeleteEndpoint" in account.changes and account.inventory() == {}


def test_when_clearing_up_fails_delete_finishes_it(sagemaker, account):
    account.failure, account.denied = "no capacity", {"DeleteEndpoint"}
    said = sagemaker("deploy")[1]
    assert "no capacity" in said and "may still be billing" in said and "`la-neuron sagemaker delete finder`" in said
    account.denied = {"DeleteModel"}
    assert sagemaker("delete")[0] == 1
    account.denied = set()
    assert sagemaker("delete")[0] == 0 and account.inventory() == {}


@pytest.mark.parametrize(("flags", "weights"), [([], "two"), (["--instance", "ml.inf2.xlarge"], "one")])
def test_a_failed_update_keeps_the_old_endpoint(sagemaker, account, flags, weights):
    sagemaker("deploy", *TO_ZERO)
    account.write_log("finder", "the old fleet", "all is well")
    before, account.failure = account.inventory(), "out of memory"
    status, said = sagemaker("update", *flags, weights=weights)
    assert status == 1 and all(words in said for words in ("out of memory", "no driver", "still serves"))
    assert account.inventory() == before and [account.serving("finder")] == before["configs"]


def test_autoscaling_outlives_a_change_of_instance_type(sagemaker, account):
    sagemaker("deploy", *TO_ZERO)
    policies, variant = account.sent("PutScalingPolicy"), account.sent("RegisterScalableTarget")[0]
    autoscaling = account.own.client("application-autoscaling")
    suspended = {"DynamicScalingInSuspended": True}
    autoscaling.register_scalable_target(**variant | {"MaxCapacity": 9, "SuspendedState": suspended})
    target = {key: variant[key] for key in ("ServiceNamespace", "ResourceId", "ScalableDimension")}
    nightly = {"Schedule": "cron(0 2 * * ? *)", "Timezone": "Europe/Paris", "ScalableTargetAction": {"MinCapacity": 2}}
    nightly |= target | {"ScheduledActionName": "nightly"}
    for name, over in {"once": {"Schedule": "at(2020-01-01T00:00:00)"}, "ended": {"EndTime": LONG_AGO}}.items():
        autoscaling.put_scheduled_action(**nightly | over | {"ScheduledActionName": name})
    autoscaling.put_scheduled_action(**nightly)
    for action, flags in (("update", ["--instance", "ml.inf2.xlarge"]), ("rollback", [])):
        assert sagemaker(action, *flags)[0] == 0
        assert account.inventory()["scaling"] == [(0, 9)] and account.sent("PutScalingPolicy")[-2:] == policies
        assert account.sent("RegisterScalableTarget")[-1]["SuspendedState"] == suspended
    assert account.sent("PutScheduledAction") == [nightly] * 2
    waking = autoscaling.describe_scaling_policies(ServiceNamespace="sagemaker")["ScalingPolicies"][-1]
    assert account.sent("PutMetricAlarm")[-1]["AlarmActions"] == [waking["PolicyARN"]]
    assert account.sent("CreateModel")[1]["PrimaryContainer"]["Environment"]["LA_NEURON_DEADLINE"] == "870"


def test_delete_removes_only_what_deploy_made(sagemaker, account):
    sagemaker("deploy", name="finder-2")
    container = {"Image": IMAGE}
    variant = {"VariantName": "v", "ModelName": "finder-mine", "InstanceType": "ml.m5.large", "InitialInstanceCount": 1}
    account.sagemaker.create_model(ModelName="finder-mine", ExecutionRoleArn=ROLE, PrimaryContainer=container)
    account.sagemaker.create_endpoint_config(EndpointConfigName="finder-mine", ProductionVariants=[variant])
    account.sagemaker.create_endpoint(EndpointName="mine", EndpointConfigName="finder-mine")
    note = account.inventory()["objects"][1].replace("finder-2", "finder").replace("manifest.json", "notes.txt")
    account.s3.put_object(Bucket="bucket", Key=note, Body=b"")
    before = account.inventory()
    assert [sagemaker(action)[0] for action in ("deploy", "delete")] == [0, 0]
    assert all("left alone" in sagemaker(action, name="mine")[1] for action in ("delete", "update", "rollback"))
    assert account.inventory() == before


def test_an_update_that_sagemaker_refuses(sagemaker, account, monkeypatch):
    sagemaker("deploy")
    before, aws = account.inventory(), Aws()
    stubbed, change = aws.new_client("sagemaker"), Aws.change
    expected = {"EndpointName": "finder", "EndpointConfigName": ANY, "RetainAllVariantProperties": True}
    aws._clients["sagemaker"] = stubbed
    monkeypatch.setattr(
        Aws, "change", lambda own, *call, **sent: change(aws if call[1] == "update_endpoint" else own, *call, **sent)
    )
    with Stubber(stubbed) as stubber:
        stubber.add_client_error("update_endpoint", "ResourceLimitExceeded", "The limit is 1", expected_params=expected)
        status, said = sagemaker("update", weights="two")
        stubber.assert_no_pending_responses()
    assert status == 1 and "ResourceLimitExceeded: The limit is 1" in said and account.inventory() == before


def test_invoke(sagemaker, account, server, monkeypatch):
    sagemaker("deploy")
    with front_of(server, monkeypatch):
        table = sagemaker("invoke", SAMPLE, "--labels", "circle", "--stream")[1].splitlines()
        result = json.loads(sagemaker("invoke", SAMPLE, "--task", "point", "--phrase", "square", "--json")[1])
    assert [line.split()[0] for line in table] == ["circle", "circle", "label", "circle", "circle"]
    assert result["point_labels"] == ["square"]
    assert "no labels were given" in sagemaker("invoke", SAMPLE)[1]


def test_an_asynchronous_call_passes_through_s3(account, server, eager):
    def answer(params, **_):
        """SageMaker's part, between the queue and the container."""
        body = account.s3.get_object(**S3Place.parse(params["InputLocation"]).keywords)["Body"].read()
        reply = server.http.post("/invocations", content=body if succeeds else b'{"image": "!", "labels": "a"}')
        account.s3.put_object(Bucket="bucket", Key="out" if succeeds else "failed", Body=reply.content)

    client = Client("finder", s3="s3://bucket/requests")
    runtime = client._transport._runtime
    runtime.meta.events.register("provide-client-params", answer)
    locations = {"OutputLocation": "s3://bucket/out", "FailureLocation": "s3://bucket/failed"}
    with Stubber(runtime) as stubber:
        for _ in range(2):
            stubber.add_response("invoke_endpoint_async", locations)
        succeeds = True
        assert client.detect(SAMPLE, "circle").token_ids == eager.detect(SAMPLE, "circle").token_ids
        succeeds = False
        with pytest.raises(ImageError, match="not valid base64"):
            client.detect(SAMPLE, "circle")
    assert account.inventory() == {}


def test_the_check_against_the_service_model_can_fail(account):
    shape = account.sagemaker.meta.service_model.operation_model("CreateEndpointConfig").input_shape
    variant = {"InstanceType": "inf2.xlarge", "ContainerStartupHealthCheckTimeoutInSeconds": 3601}
    assert len(list(violations({"EndpointConfigName": "a_b", "ProductionVariants": [variant]}, shape, ""))) == 3
