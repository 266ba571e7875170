"""`la-neuron sagemaker compile`, against moto with a stand-in for what Processing does around the container."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from botocore.exceptions import EndpointConnectionError
from botocore.stub import ANY, Stubber
from moto.sagemaker.models import sagemaker_backends

from la_neuron.core.aws import S3Place
from la_neuron.engine.artifact.store import Artifact
from la_neuron.engine.profiles import Profile, profile_text
from la_neuron.sagemaker.artifacts import S3Artifact, open_or_assume
from la_neuron.sagemaker.aws import Aws
from la_neuron.sagemaker.compile_job import CompileJob, compile_in_job
from la_neuron.sagemaker.logs import JOB_GROUP, JobLog
from tests.support.account import CONTROLS, IMAGE, KEY, REPOSITORY, ROLE, TAGS, VPC, neuron_artifact, refusal, tags_in
from tests.support.recorded import TINY

OUT = "s3://bucket/compiled/v1"
BUCKETS = Profile(patches=(64,), context_rows=(64,), cache_length=(128,), answer_tokens=32)


class Processing:
    """Its methods are what happens just before one of our looks at the job."""

    def __init__(self, account, folder):
        self.account, self.folder = account, folder

    @property
    def request(self):
        return self.account.sent("CreateProcessingJob")[-1]

    @property
    def job(self):
        return sagemaker_backends["123456789012"]["us-east-1"].processing_jobs[self.request["ProcessingJobName"]]

    def here(self, text):
        return text.replace("/opt/ml/processing", str(self.folder))

    def log(self, message):
        self.account.write_log(None, f"{self.request['ProcessingJobName']}/algo-1-1", message, JOB_GROUP)

    def start(self):
        self.job.processing_job_status = "InProgress"
        for each in (each["S3Input"] for each in self.request.get("ProcessingInputs", [])):
            prefix = each["S3Uri"].removeprefix("s3://bucket/")
            for key in [key for key in self.account.inventory()["objects"] if key.startswith(prefix)]:
                path = Path(self.here(each["LocalPath"]), key.removeprefix(prefix).lstrip("/"))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self.account.s3.get_object(Bucket="bucket", Key=key)["Body"].read())
        self.log("started")

    def run_container(self):
        app, [output] = self.request["AppSpecification"], self.request["ProcessingOutputConfig"]["Outputs"]
        (folder := Path(self.here(output["S3Output"]["LocalPath"]))).mkdir(parents=True)
        command = [*map(self.here, app["ContainerEntrypoint"] + app["ContainerArguments"])]
        environment = os.environ | {"PATH": f"{sys.exec_prefix}/bin{os.pathsep}{os.environ['PATH']}"}
        ran = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.log(ran.stdout)
        self.account.put_folder(folder, S3Place.parse(output["S3Output"]["S3Uri"]).key)
        self.job.processing_job_status = "Failed" if ran.returncode else "Completed"
        self.job.failure_reason = f"AlgorithmError: , exit code: {ran.returncode}"

    def succeed(self):
        self.account.put_folder(neuron_artifact(self.folder / "made"), S3Place.parse(OUT).key)
        self.job.processing_job_status = "Completed"

    def end_as_stopped(self):
        self.job.processing_job_status = "Stopped"


@pytest.fixture
def processing(account, tmp_path):
    return Processing(account, tmp_path / "processing")


@pytest.fixture
def compile_(cli, account):
    def run(checkpoint, *flags, looks=()):
        account.before["DescribeProcessingJob"] = list(looks)
        status, out, errors = cli(
            "sagemaker", "compile", checkpoint, "--out", OUT, "--image", IMAGE, "--role", ROLE, *flags
        )
        return status, out + errors

    return run


def test_the_jobs_own_command_compiles_an_artifact(needs_xla, compile_, processing, account, tmp_path):
    checkpoint = shutil.copytree(TINY, tmp_path / "tuned")
    (checkpoint / "optimizer.pt").write_text("large")
    (tmp_path / "mine.toml").write_text(profile_text(BUCKETS))
    flags = ["--target", "cpu", "--buckets", tmp_path / "mine.toml", "--layers", 1, "--no-slot-copy", "--no-check"]
    looks = [processing.start, EndpointConnectionError(endpoint_url=""), None, processing.run_container]
    status, said = compile_(checkpoint, *flags, looks=looks)
    assert status == 0 and said.count("  started\n") == 1 and f"Wrote {OUT}. Deploy it" in said, said
    artifact = Artifact(processing.folder / "output")
    assert (artifact.name, artifact.manifest.buckets, artifact.manifest.slot_copy) == ("tuned", BUCKETS, False)
    assert account.inventory()["objects"] == sorted(
        f"compiled/v1/{each}" for each in [*artifact.manifest.files, "manifest.json"]
    )
    assert not list(processing.folder.rglob("optimizer.pt"))
    assert processing.request["AppSpecification"]["ImageUri"].startswith(f"{REPOSITORY}@sha256:")


def test_a_failed_job_says_why_and_leaves_only_the_users_files(compile_, processing, account):
    checkpoint = account.put_folder(TINY, "tuned")
    account.s3.put_object(Bucket="bucket", Key="tuned-old/notes", Body=b"")
    before = account.inventory()
    status, said = compile_(checkpoint, "--tp", 1, looks=[processing.start, processing.run_container])
    assert status == 1 and "  error: the Neuron SDK is not installed" in said and "exit code: 1" in said
    assert account.inventory() == before and not list(processing.folder.rglob("notes"))
    assert not any(each["Key"].endswith(".safetensors") for each in account.sent("GetObject"))


def test_ctrl_c_stops_the_job_and_removes_its_inputs(compile_, processing, account):
    looks = [processing.start, KeyboardInterrupt(), None, processing.end_as_stopped]
    assert compile_(TINY, "--tp", 1, looks=looks)[0] == 130
    assert account.changes.index("StopProcessingJob") < account.changes.index("DeleteObject")
    assert account.inventory() == {}


def test_a_job_that_is_refused_leaves_nothing(compile_, account):
    account.before["CreateProcessingJob"] = [refusal("ResourceLimitExceeded", "The limit is 0")]
    status, said = compile_(TINY, "--tp", 1)
    assert status == 1 and "The limit is 0\nNo job is running" in said and account.inventory() == {}


def test_a_job_that_is_out_of_time_or_out_of_sight(compile_, processing, account):
    status, said = compile_(TINY, "--tp", 1, "--max-hours", 0.5, looks=[processing.end_as_stopped])
    assert status == 1 and "limit of 0.5 hours" in said and account.inventory() == {}
    assert processing.request["StoppingCondition"] == {"MaxRuntimeInSeconds": 1800}
    status, said = compile_(TINY, "--tp", 1, looks=[processing.start, refusal("ExpiredTokenException")])
    assert status == 1 and f"--processing-job-name {processing.request['ProcessingJobName']}" in said
    assert "StopProcessingJob" not in account.changes and account.inventory()["objects"]


@pytest.mark.parametrize(("instance", "volume_key"), [("r7i.4xlarge", KEY), ("ml.r5d.4xlarge", None)])
def test_the_controls_reach_the_job(compile_, processing, account, instance, volume_key):
    account.denied = {"GetLogEvents"}
    looks = [processing.start, processing.succeed]
    status, said = compile_(TINY, "--tp", 1, "--instance", instance, *CONTROLS, looks=looks)
    assert status == 0 and said.count("its log cannot be read") == 1 and ("local disks" in said) == (not volume_key)
    request = processing.request
    assert request["NetworkConfig"] == {"EnableNetworkIsolation": True, "VpcConfig": VPC} and tags_in(request) == TAGS
    assert request["ProcessingResources"]["ClusterConfig"].get("VolumeKmsKeyId") == volume_key
    assert request["ProcessingResources"]["ClusterConfig"]["VolumeSizeInGB"] == (200 if volume_key else 75)
    assert (
        {each["SSEKMSKeyId"] for each in account.sent("PutObject")}
        == {request["ProcessingOutputConfig"]["KmsKeyId"]}
        == {KEY}
    )


@pytest.mark.parametrize("is_isolated", [False, True])
def test_a_hub_id_is_fetched_by_the_job_unless_it_has_no_network(
    compile_, processing, account, monkeypatch, tmp_path, is_isolated
):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: TINY)
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    (adapter / "adapter_model.safetensors").write_text("weights")
    flags = (
        ["--lora", adapter, "--network-isolation"]
        if is_isolated
        else ["--lora", account.put_folder(adapter, "adapter")]
    )
    status, said = compile_("org/model", "--tp", 1, *flags, looks=[processing.start, processing.succeed])
    assert status == 0, said
    *_, target, checkpoint, lora = map(processing.here, processing.request["AppSpecification"]["ContainerArguments"])
    assert target == "--target=inf2" and Path(lora.removeprefix("--lora="), "adapter_model.safetensors").exists()
    assert Path(checkpoint, "model.safetensors").exists() if is_isolated else checkpoint == "org/model"


def test_what_would_fail_costs_no_instance(compile_, account, tmp_path):
    account.put_folder(neuron_artifact(tmp_path / "old"), "old")
    account.s3.put_object(Bucket="bucket", Key="broken/config.json", Body=b"{")
    cases = {
        "tp = 3 is not possible": [TINY, "--tp", 3],
        "on a CPU instance": [TINY, "--instance", "inf2.xlarge"],
        "did you mean 'ml.r7i.4xlarge'": [TINY, "--instance", "r7i.4xlarg"],
        "is not empty": [TINY, "--out", "s3://bucket/old"],
        "a prefix of its own": [TINY, "--out", "s3://bucket/"],
        "should look like s3://": [TINY, "--out", "artifact"],
        "shorten --compiler-args": [TINY, "--tp", 1, "--compiler-args", "x" * 250],
        "at most 216 hours": [TINY, "--max-hours", "nan"],
        "there is no image": [TINY, "--image", f"{IMAGE}-absent"],
        "there is no folder": [tmp_path / "absent"],
        "there is nothing in s3://bucket/absent/": ["s3://bucket/absent"],
        "s3://bucket/broken/config.json is damaged": ["s3://bucket/broken"],
        "is not a PEFT adapter": [TINY, "--lora", "s3://bucket/old"],
        "graphs of s3://bucket/old cannot be reused": [TINY, "--reuse-graphs", "s3://bucket/old"],
        "s3://bucket/old is an artifact": ["s3://bucket/old", "--lora", TINY],
    }
    for words, arguments in cases.items():
        status, said = compile_(*arguments)
        assert (status, account.changes) == (1, []) and words in said


def test_a_dry_run_asks_nobody_and_prints_the_request(cli, account):
    status, said, _ = cli("sagemaker", "compile", "org/model", "--out", OUT, "--quantize", "int8", "--dry-run")
    assert (status, account.calls) == (0, [])
    request = json.loads(said.partition("sagemaker.create_processing_job ")[2].splitlines()[0])
    assert request["AppSpecification"]["ContainerArguments"] == ["--quantize=int8", "--target=inf2", "org/model"]


def test_a_dry_run_does_not_take_a_missing_folder_for_a_hub_id(compile_):
    for arguments in (["./absent"], ["org/model", "--lora", "./absent"]):
        status, said = compile_(*arguments, "--dry-run")
        assert status == 1 and "there is no folder ./absent" in said


def test_an_address_may_be_a_path(account, processing):
    checkpoint = Path(account.put_folder(TINY, "tuned"))  # which pathlib spells s3:/bucket
    account.before["DescribeProcessingJob"] = [processing.succeed]
    compile_in_job(Aws(), checkpoint, OUT, CompileJob(ROLE, IMAGE), tp=1)
    assert processing.request["ProcessingInputs"][0]["S3Input"]["S3Uri"] == "s3://bucket/tuned/"
    assert isinstance(open_or_assume(Aws(dry_run=True), Path(OUT), "inf2", "2.28.0"), S3Artifact)


def test_the_log_is_followed_past_empty_pages():
    aws, expected = Aws(), {"logGroupName": ANY, "logStreamName": "job/algo-1", "startFromHead": True}
    with Stubber(aws.client("logs")) as stubber:
        stubber.add_response("describe_log_streams", {"logStreams": [{"logStreamName": "job/algo-1"}]})
        for lines, token in [([], "f/1"), (["one\x1b\rtwo"], "f/2"), ([], "f/2")]:
            page = {"events": [{"message": line} for line in lines], "nextForwardToken": token}
            stubber.add_response("get_log_events", page, expected)
            expected = expected | {"nextToken": token}
        assert list(JobLog(aws, "job").new_lines()) == ["one", "two"]
