"""`la-neuron sagemaker`, against moto and botocore's Stubber."""

import json

import pytest
from botocore.stub import ANY, Stubber

from la_neuron import ImageError
from la_neuron.checkpoint.source import LICENCE_NOTICE
from la_neuron.client import Client
from la_neuron.sagemaker import endpoint
from la_neuron.sagemaker.aws import Aws, S3Place
from tests.serving.account import IMAGE, NEWER_IMAGE, REPOSITORY, ROLE, neuron_artifact, violations
from tests.serving.front import front_of
from tests.support.recorded import SAMPLE

TO_ZERO = ("--async", "--min-instances", 0, "--max-instances", 3)


@pytest.fixture
def sagemaker(cli, account, tmp_path):
    def run(action, *flags, name="finder", **artifact):
        folder = [neuron_artifact(tmp_path / "artifact", **artifact)] if action in ("deploy", "update") else []
        required = ["--image", IMAGE, "--role", ROLE, "--s3", "s3://bucket/models/"] if action == "deploy" else []
        status, out, errors = cli("sagemaker", action, name, *folder, *required, *flags)
        return status, out + errors

    return run


def test_deploy_update_rollback_and_delete(sagemaker, account):
    status, said = sagemaker("deploy", "--max-instances", 3, "--env", "LA_NEURON_DEADLINE=30")
    assert status == 0 and said.index(LICENCE_NOTICE) < said.index("Uploading") and "$5.91 an hour" in said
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


def test_an_artifact_of_format_1_still_deploys_with_its_own_image(sagemaker):
    assert (
        sagemaker("deploy", "--dry-run", "--image", f"{REPOSITORY}:la-neuron-0.1.0-sdk2.28.0", format_version=1)[0] == 0
    )


def test_a_dry_run_prints_the_calls_and_changes_nothing(sagemaker, account):
    status, said = sagemaker("deploy", "--dry-run", "--instance", "inf2.24xlarge", *TO_ZERO)
    assert (status, account.calls) == (0, []) and "up to 3 × ml.inf2.24xlarge: an estimated $19.47 an hour" in said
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
        (["--instance", "ml.trn1.2xlarge"], {}, "needs 2 of inf2. Use ml.inf2.xlarge or"),
        ([], {"tensor_parallel": 8}, "Use ml.inf2.24xlarge or ml.inf2.48xlarge"),
        (["--instance", "ml.g5.xlarge"], {}, "no Neuron instance"),
        ([], {"target": "cpu"}, "--target inf2"),
        ([], {"sdk": "other"}, "no known Neuron SDK"),
        (["--image", NEWER_IMAGE], {}, "holds Neuron SDK 2.31.1, and the artifact was compiled with SDK 2.28.0"),
        (["--image", f"{REPOSITORY}:2.9.0-neuronx-py312-sdk2.28.0-ubuntu24.04"], {}, "has no tag like"),
        (["--image", f"{REPOSITORY}:la-neuron-9-sdk2.28.0"], {}, "there is no image"),
        (["--image", f"{REPOSITORY}:la-neuron-0.1.0-sdk2.28.0"], {}, "cannot read this artifact's format"),
        ([], {"format_version": 1}, "Migrate it"),
        (["--instance", "ml.trn2.3xlarge"], {"target": "trn2"}, "no Neuron instance"),
        (["--image", "la-neuron:latest"], {}, "should be in your ECR"),
        (["--region", "eu-west-1"], {}, "Push the image to eu-west-1"),
        (["--region", "eu-west-1", "--image", IMAGE.replace("us-east-1", "eu-west-1")], {}, "bucket is in us-east-1"),
        (["--s3", "s3://absent"], {}, "there is no bucket"),
        (["--role", "admin"], {}, "should be an ARN"),
        (["--min-instances", 0], {}, "add --async"),
        (["--env", "LA_NEURON_DEADLINE=soon"], {}, "deadline"),
        (["--env", "LA_NEURON_API_KEY=k"], {}, "IAM guards"),
        (["--env", "A=" + "b" * 1025], {}, "1,024 bytes"),
        ([], {"name": "la_neuron"}, "inner hyphens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mismatch_is_refused_before_anything_is_made(sagemaker, account, flags, artifact, words):
    status, said = sagemaker("deploy", *flags, **artifact)
    assert (status, account.changes) == (1, []) and words in said


def test_an_update_to_another_sdk_needs_its_image(sagemaker, account):
    sagemaker("deploy")
    assert "holds Neuron SDK 2.28.0" in sagemaker("update", sdk="2.31.1")[1]
    assert sagemaker("update", "--image", NEWER_IMAGE, sdk="2.31.1")[0] == 0


def test_a_failed_deploy_says_why_and_leaves_nothing(sagemaker, account):
    account.failure = "The primary container did not pass the ping health check"
    status, said = sagemaker("deploy")
    assert status == 1 and account.failure in said and "no driver" in said and "\x1b" not in said
    assert account.inventory() == {}


@pytest.mark.parametrize(
    "denied", ["PutObject", "CreateModel", "CreateEndpointConfig", "CreateEndpoint", "PutMetricAlarm"]
)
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
    assert "no capacity" in said and "may still be billing. Run: la-neuron sagemaker delete finder" in said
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
    autoscaling.register_scalable_target(**variant | {"MaxCapacity": 9})
    for action, flags in (("update", ["--instance", "ml.inf2.xlarge"]), ("rollback", [])):
        assert sagemaker(action, *flags)[0] == 0
        assert account.inventory()["scaling"] == [(0, 9)] and account.sent("PutScalingPolicy")[-2:] == policies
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
