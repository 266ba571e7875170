"""What an operator can set. docs/serving.md has the table."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from la_neuron.errors import SettingsError
from la_neuron.validation import Schema, validated

MIB = 2**20
VARIABLE_PREFIX = "LA_NEURON_"
SAGEMAKER_MODEL = "/opt/ml/model"
# Unless told otherwise, a batch job waits 600 s and an asynchronous call 900. In both, SageMaker holds the queue and
# limits what it sends at once, and a 429 would only fail the request.
BATCH_OPTIONS = {"deadline": 570, "max_prompts": 10**6}
ASYNCHRONOUS_OPTIONS = BATCH_OPTIONS | {"deadline": 870}

Seconds = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=1)]


class ServerOptions(Schema):
    """Each is a flag, and the variable LA_NEURON_<NAME>, as SageMaker passes no flags."""

    host: str = Field("127.0.0.1", description="the address to listen on (default 127.0.0.1; 0.0.0.0 in the container)")
    port: int = Field(8080, ge=0, le=65535, description="default 8080; 0 takes any free port")
    api_key: str | None = Field(
        None, pattern=r"^[!-~]+$", description="require this key. Prefer the variable: other users can see a flag"
    )
    replicas: Count | None = Field(None, description="model processes (default: as many as the NeuronCores hold, or 1)")
    deadline: Seconds = Field(50, description="seconds, after which a request gets its boxes so far (default 50)")
    stream_deadline: Seconds = Field(450, description="the same for a streamed request (default 450)")
    stall_seconds: Seconds | None = Field(
        None, description="restart a replica whose pass takes longer (default 60 on Neuron, otherwise 900)"
    )
    max_body_mib: Count = Field(100, description="the largest request (default 100)")
    max_decoded_mib: Count = Field(2048, description="bodies and decoded images held at once, a replica (default 2048)")
    max_prompts: Count | None = Field(None, description="prompts accepted at once, a replica (default 16 a slot)")
    default_query: str = Field("", description="for raw images that come with none, such as labels=cat,dog")


def read_options(given: Mapping[str, Any], environment: Mapping[str, str], in_container: bool) -> ServerOptions:
    """A flag wins over its variable, and that over what SageMaker's own variables imply."""
    implied: dict[str, Any] = {"host": "0.0.0.0"} if in_container else {}
    if port := environment.get("SAGEMAKER_BIND_TO_PORT"):
        implied["port"] = port
    if environment.get("SAGEMAKER_BATCH") == "true":
        implied |= BATCH_OPTIONS
    names = ServerOptions.model_fields
    variables = {name: value for name in names if (value := environment.get(VARIABLE_PREFIX + name.upper()))}
    flags = {name: given[name] for name in names if given.get(name) is not None}
    return validated(ServerOptions, implied | variables | flags, SettingsError, "server options")
