# One image that compiles and serves, so an artifact is served on the SDK that compiled it. From the repository's root:
#   docker build -f compile/Dockerfile -t la-neuron .
#   docker run -v "$PWD:/work" la-neuron compile nvidia/LocateAnything-3B --target inf2 --out artifact
#   docker run --device /dev/neuron0 -p 127.0.0.1:8080:8080 -v "$PWD/artifact:/opt/ml/model:ro" la-neuron serve
ARG SDK=2.28.0
ARG BASE=public.ecr.aws/neuron/pytorch-inference-neuronx:2.9.0-neuronx-py312-sdk${SDK}-ubuntu24.04
FROM ${BASE}
ARG SDK

COPY . /opt/la-neuron
# The constraints make pip fail rather than replace a package that the SDK was built with, or take transformers 5.
RUN python -m pip list --format=freeze | grep -iE '^(torch|neuronx|libneuronxla|numpy|transformers)[^=]*==' > /opt/la-neuron/held.txt \
 && echo 'transformers<5' >> /opt/la-neuron/held.txt \
 && python -m pip install --no-cache-dir --constraint /opt/la-neuron/held.txt '/opt/la-neuron[serve,media]'
# Deploy believes the image's tag, so the build proves it.
RUN python -c "import sys; from la_neuron.backends.neuron import sdk; found = sdk.installed_versions(); \
sys.exit(None if sdk.sdk_release(found) == '${SDK}' else f'the base image does not hold Neuron SDK ${SDK}: {found}')"

LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
ENV LA_NEURON_HOST=0.0.0.0 PYTHONUNBUFFERED=1
WORKDIR /work
EXPOSE 8080
# The base's check would mark a long compile as unhealthy. SageMaker asks /ping itself.
HEALTHCHECK NONE
ENTRYPOINT ["la-neuron"]
CMD ["serve"]
