"""Every call to AWS in the source is in the documented policies, whether or not another test makes it."""

import ast
from functools import cache

import pytest
from botocore import xform_name
from botocore.session import get_session

from la_neuron.core.storage import s3
from tests.support.account import violations
from tests.support.policies import CALLER, DEPLOYER, EXECUTION_ROLE, WITH_KMS, WITH_VPC, refusals
from tests.support.recorded import ROOT

SOURCES = {
    path.relative_to(ROOT).as_posix(): path for each in ("la_neuron", "scripts") for path in (ROOT / each).rglob("*.py")
}
DEPLOYING = ("la_neuron/sagemaker/", "la_neuron/cli/commands/sagemaker.py", "scripts/build_image.py")
AWS_MODULES = ("boto3", "botocore", "la_neuron.core.storage", "la_neuron.sagemaker")
KNOWN_SERVICES = set(get_session().get_available_services())
TAKE_A_SERVICE = {"call", "find", "listed", "change", "change_when_visible", "remove", "client", "new_client"}
IN_PARTS = ["CreateMultipartUpload", "CompleteMultipartUpload", "AbortMultipartUpload"]
TRANSFERS = {
    **dict.fromkeys(("upload_file", "upload_fileobj"), ("PutObject", "UploadPart", *IN_PARTS)),
    **dict.fromkeys(("download_file", "download_fileobj"), ("HeadObject", "GetObject")),
    "copy": ("CopyObject", "UploadPartCopy", *IN_PARTS),
}


@cache
def operations(service):
    """By boto3's name for them."""
    named = {xform_name(name): [name] for name in get_session().get_service_model(service).operation_names}
    return named | (TRANSFERS if service == "s3" else {})


def uses_aws(tree):
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    names = [
        f"{getattr(node, 'module', None) or ''}.{each.name}".lstrip(".") for node in imports for each in node.names
    ]
    return any(name.startswith(AWS_MODULES) for name in names)


def boto_calls(tree):
    """Calls that name their service and operation, and any other word that is an operation of a service in use."""
    nodes = list(ast.walk(tree))
    constants = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    services, named = {"s3", "sagemaker-runtime"}, set()
    for node in nodes:
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in TAKE_A_SERVICE:
            first, second, *_ = [
                getattr(constants.get(ast.unparse(each), each), "value", None) for each in node.args
            ] + [None] * 2
            if isinstance(first, str) and first in KNOWN_SERVICES:
                services.add(first)
                named |= {(first, second)} if isinstance(second, str) else set()
    words = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    words |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    words -= {"copy", *(word for _, word in named)}
    named |= {(service, word) for service in services for word in words & operations(service).keys()}
    return {(service, operation) for service, word in named for operation in operations(service)[word]}


def faults(source, policy):
    return [fault for call in sorted(boto_calls(ast.parse(source))) for fault in refusals(*call, policy=policy)]


def test_every_call_in_the_source_is_in_its_policy():
    texts = {name: path.read_text(encoding="utf-8") for name, path in SOURCES.items()}
    trees = {
        name: tree for name, text in texts.items() if uses_aws(tree := ast.parse(text)) or name.startswith(DEPLOYING)
    }
    found = {name: faults(texts[name], DEPLOYER if name.startswith(DEPLOYING) else CALLER) for name in trees}
    assert {name: each for name, each in found.items() if each} == {}
    seen = {operation for tree in trees.values() for _, operation in boto_calls(tree)}
    assert {"InvokeEndpointAsync", "ListObjectsV2", "PutScheduledAction", "ListModels", "CreateRepository"} <= seen
    stored = {operation for _, operation in boto_calls(trees["la_neuron/core/storage/s3.py"])}
    assert {"HeadObject", "GetObject", "PutObject", "UploadPart", "DeleteObject", "ListObjectsV2"} <= stored


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ('aws.change("sagemaker", "create_transform_job")', "sagemaker:CreateTransformJob"),
        ('SERVICE = "sts"\naws.call(SERVICE, "get_caller_identity")', "sts:GetCallerIdentity"),
        ('aws.new_client("sqs").send_message()', "sqs:SendMessage"),
        ("s3().restore_object()", "s3:RestoreObject"),
        ('client = s3()\nclient.create_bucket(Bucket="a")', "s3:CreateBucket"),
    ],
)
def test_a_new_call_is_noticed(source, named):
    [fault] = faults(source, DEPLOYER)
    assert named in fault


def test_what_transfers_send_is_in_the_callers_policy(s3_server, tmp_path):
    s3_server.create_bucket(Bucket="policies")
    (file := tmp_path / "file").write_bytes(bytes(s3.PART_BYTES + 1))
    sent, found = set(), []

    def record(params, model, **_):
        sent.add(model.name)
        found.extend([*refusals("s3", model.name, params, CALLER), *violations(params, model.input_shape, model.name)])

    s3.s3().meta.events.register("provide-client-params", record)
    s3.put_file("s3://policies/a/large", file)
    s3.get_file("s3://policies/a/large", file)
    s3.put_bytes("s3://policies/a/small", b"1")
    for name in s3.names_under("s3://policies/a"):
        s3.delete(f"s3://policies/a/{name}")
    assert found == [] and {"ListObjectsV2", "GetObject", "PutObject", "UploadPart", "DeleteObject"} <= sent


def test_what_aws_does_on_our_behalf_is_granted():
    """No request of ours shows these. They are from SageMaker's and S3's guides."""
    assert {"s3:GetObject", "s3:ListBucket", "s3:PutObject", "s3:AbortMultipartUpload"} <= EXECUTION_ROLE
    assert "s3:AbortMultipartUpload" in DEPLOYER & CALLER
    assert {"kms:CreateGrant", "kms:Encrypt", "kms:Decrypt", "kms:GenerateDataKey"} <= WITH_KMS
    assert {"ec2:CreateNetworkInterface", "ec2:DescribeSubnets"} <= WITH_VPC
