"""An AWS account in moto, with what moto lacks: Neuron instances, updates, slow starts and failures."""

import json
import time
from contextlib import contextmanager

import boto3
import regex  # the service models use \p{...}
from botocore import handlers
from botocore.exceptions import ClientError
from moto import mock_aws
from moto.core.responses import ActionResult
from moto.sagemaker import models, responses
from moto.sagemaker.exceptions import ValidationError

from la_neuron.engine.artifact.manifest import FileRecord, Manifest, write_manifest
from la_neuron.engine.backends.neuron.sdk import SDKS
from la_neuron.engine.checkpoint.config import read_config
from la_neuron.engine.profiles import load_profile
from la_neuron.sagemaker import aws, compile_job, endpoint as endpoint_module
from la_neuron.sagemaker.aws import image_tag
from tests.support.policies import refusals
from tests.support.recorded import TINY

ROLE = "arn:aws:iam::123456789012:role/la-neuron-endpoint"
REPOSITORY = "123456789012.dkr.ecr.us-east-1.amazonaws.com/la-neuron"
IMAGE, NEWER_IMAGE = (f"{REPOSITORY}:{image_tag(sdk)}" for sdk in ("2.28.0", "2.31.1"))
READS = ("Describe", "List", "Get", "Head")
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
KEY = "arn:aws:kms:us-east-1:123456789012:key/1234abcd-12ab-34cd-56ef-1234567890ab"
VPC = {"Subnets": ["subnet-0a", "subnet-0b"], "SecurityGroupIds": ["sg-0c"]}
CONTROLS = ("--subnets", "subnet-0a,subnet-0b", "--security-groups", "sg-0c", "--network-isolation")
CONTROLS += ("--kms-key", KEY, "--tag", "cost centre=R+D", "--tag", "empty=")
TAGS = {"cost centre": "R+D", "empty": ""}


def refusal(code, message="", status=400):
    return ClientError(
        {"Error": {"Code": code, "Message": message}, "ResponseMetadata": {"HTTPStatusCode": status}}, ""
    )


def tags_in(request):
    return {tag["Key"]: tag["Value"] for tag in request["Tags"] if not tag["Key"].startswith("la-neuron:")}


def neuron_artifact(folder, weights="one", target="inf2", sdk="2.28.0", tensor_parallel=2, format_version=3):
    """A true manifest over stand-in files: deploying reads no graph."""
    files = {"weights/rank0.safetensors": weights, "graphs/model.pt": "graphs"}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    config = read_config(TINY)
    config = config.model_copy(update={"text_config": config.text_config.model_copy(update={"rms_norm_eps": 0.5})})
    build = {"target": target, "dtype": "bfloat16", "tensor_parallel": tensor_parallel, "buckets": load_profile("demo")}
    build["format_version"] = format_version
    records = {name: FileRecord.of(folder / name) for name in files}
    source = {"name": "not-the-demo", "fingerprint": weights[:64]}
    write_manifest(folder, Manifest(**build, model=config, versions=SDKS.get(sdk, {}), source=source, files=records))
    return folder


def matches(java_pattern, text):
    return regex.fullmatch(java_pattern.replace(r"\uD800\uDC00-\uDBFF\uDFFF", r"\U00010000-\U0010FFFF"), text)


def violations(value, shape, path):
    """Of the limits that botocore leaves to the service: patterns, enums and maximums."""
    limits = shape.metadata
    size = value if isinstance(value, int | float) else len(value) if hasattr(value, "__len__") else 0
    if size > limits.get("max", size):
        yield f"{path} is over {limits['max']}"
    if "enum" in limits and value not in limits["enum"]:
        yield f"{path} = {value!r} is not in its enum"
    if "pattern" in limits and isinstance(value, str) and not matches(limits["pattern"], value):
        yield f"{path} = {value!r} does not match {limits['pattern']}"
    if shape.type_name == "structure" and not shape.is_document_type:
        parts = [(each, shape.members[key], f"{path}.{key}") for key, each in value.items() if key in shape.members]
    elif shape.type_name == "map":
        parts = [part for key, each in value.items() for part in ((key, shape.key, path), (each, shape.value, path))]
    else:
        parts = [(each, shape.member, path) for each in value] if shape.type_name == "list" else []
    for part in parts:
        yield from violations(*part)


class Account:
    def __init__(self):
        self.own = boto3.Session()  # made before the recorder is hooked in, so that a test's own calls are not counted
        self.sagemaker, self.s3 = self.own.client("sagemaker"), self.own.client("s3")
        self.calls, self.faults = [], []
        self.denied = set()  # operations
        self.failure = None  # why the next start fails
        self.before = {}  # by operation: what its next calls meet, each an error to raise, a function or None
        self.instances = 1  # that an endpoint runs now
        self.s3.create_bucket(Bucket="bucket")
        self.own.client("ecr").create_repository(repositoryName="la-neuron")
        for image in (IMAGE, NEWER_IMAGE):
            self.push(image)

    def push(self, image, media_type=DOCKER_MANIFEST):
        manifest = json.dumps({"mediaType": media_type, "layers": [{"digest": image}]})
        self.own.client("ecr").put_image(
            repositoryName="la-neuron", imageManifest=manifest, imageTag=image.split(":")[1]
        )

    def put_folder(self, folder, prefix):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.s3.put_object(Bucket="bucket", Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())
        return f"s3://bucket/{prefix}"

    def record(self, params, model, **_):
        self.calls.append((model.name, dict(params)))
        self.faults += violations(params, model.input_shape, model.name)
        self.faults += refusals(model.service_model.service_name, model.name, params)
        if model.name in self.denied:
            raise refusal("AccessDeniedException", "not authorized")
        event = self.before[model.name].pop(0) if self.before.get(model.name) else None
        if isinstance(event, BaseException):
            raise event
        if event:
            event()

    def sent(self, operation):
        return [parameters for name, parameters in self.calls if name == operation]

    @property
    def changes(self):
        return [name for name, _ in self.calls if not name.startswith(READS)]

    def serving(self, name):
        return self.sagemaker.describe_endpoint(EndpointName=name)["EndpointConfigName"]

    def inventory(self):
        scaling = self.own.client("application-autoscaling")
        targets = scaling.describe_scalable_targets(ServiceNamespace="sagemaker")["ScalableTargets"]
        found = {
            "endpoints": [each["EndpointName"] for each in self.sagemaker.list_endpoints()["Endpoints"]],
            "configs": [
                each["EndpointConfigName"] for each in self.sagemaker.list_endpoint_configs()["EndpointConfigs"]
            ],
            "models": [each["ModelName"] for each in self.sagemaker.list_models()["Models"]],
            "objects": [each["Key"] for each in self.s3.list_objects_v2(Bucket="bucket").get("Contents", [])],
            "scaling": [(each["MinCapacity"], each["MaxCapacity"]) for each in targets],
            "alarms": [each["AlarmName"] for each in self.own.client("cloudwatch").describe_alarms()["MetricAlarms"]],
        }
        return {kind: each for kind, each in found.items() if each}

    def write_log(self, name, stream, message, group=None):
        logs, place = self.own.client("logs"), {"logGroupName": group or f"/aws/sagemaker/Endpoints/{name}"}
        if not logs.describe_log_groups(logGroupNamePrefix=place["logGroupName"])["logGroups"]:
            logs.create_log_group(**place)
        if not logs.describe_log_streams(**place, logStreamNamePrefix=stream)["logStreams"]:
            logs.create_log_stream(**place, logStreamName=stream)
        logs.put_log_events(
            **place, logStreamName=stream, logEvents=[{"timestamp": int(1000 * time.time()), "message": message}]
        )


def _teach_moto(account, monkeypatch):
    """An endpoint is Creating or Updating at the first look, and has its outcome at the second."""
    backend = models.SageMakerModelBackend
    create, describe, delete = backend.create_endpoint, backend.describe_endpoint, backend.delete_endpoint
    create_model = responses.SageMakerResponse.create_model
    outcomes = {}

    def create_isolated_model(self):
        reply = create_model(self)
        model = self.sagemaker_backend.describe_model(self._get_param("ModelName"))
        model.enable_network_isolation = self._get_param("EnableNetworkIsolation", False)
        return reply

    def start(endpoint, status, config):
        endpoint.endpoint_status, outcomes[endpoint.endpoint_name] = status, [config, None]
        return endpoint

    def create_endpoint(self, endpoint_name, endpoint_config_name, tags):
        return start(create(self, endpoint_name, endpoint_config_name, tags), "Creating", endpoint_config_name)

    def update_endpoint(self):
        name, config = self._get_param("EndpointName"), self._get_param("EndpointConfigName")
        endpoint, configs = self.sagemaker_backend.endpoints[name], self.sagemaker_backend.endpoint_configs
        types = {
            configs[each].production_variants[0]["InstanceType"] for each in (config, endpoint.endpoint_config_name)
        }
        if len(types) > 1 and "scaling" in account.inventory():
            raise ValidationError(message="The variant is a scalable target, so its instance type cannot change")
        return ActionResult({"EndpointArn": start(endpoint, "Updating", config).arn})

    def describe_endpoint(self, endpoint_name):
        if outcomes.get(endpoint_name) and (config := outcomes[endpoint_name].pop()):
            endpoint = self.endpoints[endpoint_name]
            has_failed = account.failure and endpoint.endpoint_status == "Creating"
            endpoint.endpoint_status, endpoint.failure_reason = "Failed" if has_failed else "InService", account.failure
            if account.failure:
                account.write_log(endpoint_name, config, "error: the model did not load: \x1b[2Jno driver")
            else:
                endpoint.endpoint_config_name = config
        for variant in getattr(self.endpoints.get(endpoint_name), "production_variants", []):
            variant.update(DesiredInstanceCount=account.instances, CurrentInstanceCount=account.instances)
        return describe(self, endpoint_name)

    def delete_endpoint(self, endpoint_name):
        if outcomes.get(endpoint_name):
            raise ValidationError(message="Cannot update in-progress endpoint")
        delete(self, endpoint_name)

    for method in (create_endpoint, describe_endpoint, delete_endpoint):
        monkeypatch.setattr(backend, method.__name__, method)
    monkeypatch.setattr(responses.SageMakerResponse, "update_endpoint", update_endpoint, raising=False)
    monkeypatch.setattr(responses.SageMakerResponse, "create_model", create_isolated_model)
    monkeypatch.setattr(models.FakeEndpointConfig, "validate_instance_type", lambda *_: None)


@contextmanager
def mocked_account(monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)  # requests to it would go past this mock
    monkeypatch.setattr(endpoint_module, "POLL_SECONDS", 0)
    monkeypatch.setattr(compile_job, "POLL_SECONDS", 0)
    monkeypatch.setattr(aws, "CONSISTENCY_SECONDS", 0)
    with mock_aws():
        account = Account()
        _teach_moto(account, monkeypatch)
        hooked = [*handlers.BUILTIN_HANDLERS, ("provide-client-params", account.record)]
        monkeypatch.setattr(handlers, "BUILTIN_HANDLERS", hooked)
        yield account
    assert account.faults == []
