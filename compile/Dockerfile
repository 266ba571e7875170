# One image that compiles and serves, so an artifact is served on the SDK that compiled it. From the repository's root:
#   docker build -f compile/Dockerfile -t la-neuron .
#   docker run -v "$PWD:/work" la-neuron compile nvidia/LocateAnything-3B --target inf2 --out artifact
#   docker run --device /dev/neuron0 -p 127.0.0.1:8080:8080 -v "$PWD/artifact:/opt/ml/model:ro" la-neuron serve
# Its runtime must suit the host's driver. The default suits SageMaker. For EC2, add
#   --build-arg DRIVER="$(cat /sys/module/neuron/version)"
ARG SDK=2.28.0
ARG BASE=public.ecr.aws/neuron/pytorch-inference-neuronx:2.9.0-neuronx-py312-sdk${SDK}-ubuntu24.04
FROM ${BASE}
ARG SDK

# Ray's head node sets up its workers with these.
RUN apt-get update && apt-get install -y --no-install-recommends openssh-client rsync && rm -rf /var/lib/apt/lists/*

COPY . /opt/la-neuron
# The packages that the SDK was built with are asked for again as they are. So pip fails rather than replace one, break
# what one depends on, or take transformers 5.
RUN python -m pip list --format=freeze | grep -iE '^(torch|neuronx|libneuronxla|nki|numpy|transformers)[^=]*==' > /opt/la-neuron/held.txt \
 && echo 'transformers<5' >> /opt/la-neuron/held.txt \
 && python -m pip install --no-cache-dir --requirement /opt/la-neuron/held.txt '/opt/la-neuron[serve,media,s3,ray,parquet,sagemaker]'
# AWS does not always pin these two, so a base tag that is built again may hold later ones than its SDK's.
RUN python -m pip install --no-cache-dir --no-deps --index-url https://pip.repos.neuron.amazonaws.com \
    $(python -c "from la_neuron.engine.backends.neuron.sdk import NKI, SDKS; \
print('libneuronxla==' + SDKS['${SDK}']['libneuronxla'], 'nki==' + NKI['${SDK}'])")
ARG DRIVER=
RUN [ -z "$DRIVER" ] || { apt-get update && /opt/la-neuron/scripts/install_runtime.sh python "$DRIVER"; }
# Deploy believes the image's tag, so the build proves it.
RUN python -c "import sys; from la_neuron.engine.backends.neuron import sdk; found = sdk.installed_versions(); \
sys.exit(None if sdk.sdk_release(found) == '${SDK}' else f'the base image does not hold Neuron SDK ${SDK}: {found}')"

LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
ENV LA_NEURON_HOST=0.0.0.0 PYTHONUNBUFFERED=1
WORKDIR /work
EXPOSE 8080
# The base's check would mark a long compile as unhealthy. SageMaker asks /ping itself.
HEALTHCHECK NONE
ENTRYPOINT ["la-neuron"]
CMD ["serve"]
