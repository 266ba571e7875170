"""Every call to AWS in the source is in the documented policies, whether or not another test makes it."""

import ast
import inspect
from functools import cache

import pytest
import s3fs
from botocore import xform_name
from botocore.session import get_session

from la_neuron.core.storage.s3 import s3
from tests.support.account import violations
from tests.support.policies import CALLER, DEPLOYER, EXECUTION_ROLE, WITH_KMS, WITH_VPC, refusals
from tests.support.recorded import ROOT

SOURCES = {
    path.relative_to(ROOT).as_posix(): path for each in ("la_neuron", "scripts") for path in (ROOT / each).rglob("*.py")
}
DEPLOYING = ("la_neuron/sagemaker/", "la_neuron/cli/commands/sagemaker.py", "scripts/build_image.py")
AWS_MODULES = ("boto3", "botocore", "s3fs", "la_neuron.core.storage.s3", "la_neuron.sagemaker")
KNOWN_SERVICES = set(get_session().get_available_services())
TAKE_A_SERVICE = {"call", "find", "listed", "change", "change_when_visible", "remove", "client", "new_client"}
IN_PARTS = ["CreateMultipartUpload", "CompleteMultipartUpload", "AbortMultipartUpload"]
TRANSFERS = {"upload_file": ["PutObject", "UploadPart", *IN_PARTS], "copy": ["CopyObject", "UploadPartCopy", *IN_PARTS]}
LARGE = bytes(11 * 2**20)


def open_both_ways(fs, file):
    with fs.open("policies/opened", "wb", block_size=5 * 2**20) as written:
        written.write(LARGE)
    with fs.open("policies/opened") as read:
        read.read(1)


# Each method of s3fs that the source may use, and a use of it. The test below sees what it sends.
S3FS_USES = {
    "put_file": lambda fs, file: fs.put_file(str(file), "policies/a/large", chunksize=5 * 2**20),
    "pipe_file": lambda fs, file: fs.pipe_file("policies/a/small", b"1"),
    "get_file": lambda fs, file: fs.get_file("policies/a/small", str(file)),
    "cat_file": lambda fs, file: fs.cat_file("policies/a/small"),
    "info": lambda fs, file: (fs.info("policies/a/small"), fs.info("policies/a")),
    "size": lambda fs, file: fs.size("policies/a/small"),
    "ls": lambda fs, file: fs.ls("policies/a/"),
    "open": open_both_ways,
    "rm_file": lambda fs, file: fs.rm_file("policies/a/small"),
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


def s3fs_methods(tree):
    """Those of `s3()`, or of a name that it was assigned to."""
    assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    holders = {"s3()"} | {
        ast.unparse(each)
        for node in assignments
        if "s3()" in map(ast.unparse, [node.value, *getattr(node.value, "elts", [])])
        for each in getattr(node.targets[0], "elts", node.targets)
    }
    used = {
        node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and ast.unparse(node.value) in holders
    }
    return {
        name
        for name in used
        if inspect.getattr_static(s3fs.S3FileSystem, f"_{name}", None) or hasattr(s3fs.S3FileSystem, name)
    } - {"call_s3"}


def faults(source, policy):
    tree = ast.parse(source)
    refused = [fault for call in sorted(boto_calls(tree)) for fault in refusals(*call, policy=policy)]
    return refused + [f"s3fs's {name} is not in S3FS_USES" for name in s3fs_methods(tree) - S3FS_USES.keys()]


def test_every_call_in_the_source_is_in_its_policy():
    texts = {name: path.read_text(encoding="utf-8") for name, path in SOURCES.items()}
    trees = {
        name: tree for name, text in texts.items() if uses_aws(tree := ast.parse(text)) or name.startswith(DEPLOYING)
    }
    found = {name: faults(texts[name], DEPLOYER if name.startswith(DEPLOYING) else CALLER) for name in trees}
    assert {name: each for name, each in found.items() if each} == {}
    seen = {operation for tree in trees.values() for _, operation in boto_calls(tree)}
    assert {"InvokeEndpointAsync", "ListObjectsV2", "PutScheduledAction", "ListModels", "CreateRepository"} <= seen
    assert {"get_file", "put_file"} <= {name for tree in trees.values() for name in s3fs_methods(tree)}


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ('aws.change("sagemaker", "create_transform_job")', "sagemaker:CreateTransformJob"),
        ('SERVICE = "sts"\naws.call(SERVICE, "get_caller_identity")', "sts:GetCallerIdentity"),
        ('aws.new_client("sqs").send_message()', "sqs:SendMessage"),
        ('s3().call_s3("restore_object")', "s3:RestoreObject"),
        ('filesystem = s3()\nfilesystem.mkdir("bucket")', "mkdir"),
    ],
)
def test_a_new_call_is_noticed(source, named):
    [fault] = faults(source, DEPLOYER)
    assert named in fault


def test_what_s3fs_sends_is_in_the_callers_policy(s3_server, tmp_path):
    s3_server.create_bucket(Bucket="policies")
    (file := tmp_path / "file").write_bytes(LARGE)
    sent, found = set(), []

    def record(params, model, **_):
        sent.add(model.name)
        found.extend([*refusals("s3", model.name, params, CALLER), *violations(params, model.input_shape, model.name)])

    filesystem = s3()
    filesystem.connect()
    filesystem.s3.meta.events.register("provide-client-params", record)
    for use in S3FS_USES.values():
        use(filesystem, file)
    assert found == [] and {"ListObjectsV2", "GetObject", "PutObject", "UploadPart", "DeleteObject"} <= sent


def test_what_aws_does_on_our_behalf_is_granted():
    """No request of ours shows these. They are from SageMaker's and S3's guides."""
    assert {"s3:GetObject", "s3:ListBucket", "s3:PutObject", "s3:AbortMultipartUpload"} <= EXECUTION_ROLE
    assert "s3:AbortMultipartUpload" in DEPLOYER & CALLER
    assert {"kms:CreateGrant", "kms:Encrypt", "kms:Decrypt", "kms:GenerateDataKey"} <= WITH_KMS
    assert {"ec2:CreateNetworkInterface", "ec2:DescribeSubnets"} <= WITH_VPC
