"""The IAM policies in docs/reference/sagemaker.md, and the actions that a request needs of them."""

import json
import re

from tests.support.recorded import ROOT

_BLOCKS = re.findall(
    r"```json\n(.*?)```", (ROOT / "docs/reference/sagemaker.md").read_text(encoding="utf-8"), re.DOTALL
)
DEPLOYER, EXECUTION_ROLE, WITH_KMS, WITH_VPC, CALLER = (
    {action for statement in block.get("Statement", [block]) for action in statement["Action"]}
    for block in map(json.loads, _BLOCKS)
)
# Where IAM's names are not the API's.
_SERVICES = {"sagemaker-runtime": "sagemaker"}
_S3_ACTIONS = {
    "HeadObject": ["GetObject"],
    **{name: ["ListBucket"] for name in ("ListObjectsV2", "HeadBucket")},
    **{name: ["PutObject"] for name in ("CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload")},
    **{name: ["GetObject", "PutObject"] for name in ("CopyObject", "UploadPartCopy")},
}
_TAGGING = {"sagemaker": "AddTags", "application-autoscaling": "TagResource", "cloudwatch": "TagResource"}


def actions(service, operation, parameters=()):
    names = _S3_ACTIONS.get(operation, [operation]) if service == "s3" else [operation]
    names = [*names, _TAGGING[service]] if "Tags" in parameters else names
    needed = {f"{_SERVICES.get(service, service)}:{name}" for name in names}
    return needed | ({"iam:PassRole"} if {"RoleArn", "ExecutionRoleArn"} & set(parameters) else set())


def refusals(service, operation, parameters=(), policy=DEPLOYER):
    return [f"{action} is not in the documented policy" for action in actions(service, operation, parameters) - policy]
