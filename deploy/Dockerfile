# One image runs every command, and Ray's head and nodes. Build it from the root of the checkout:
#
#   docker build --file deploy/Dockerfile --target cuda --tag phasesplit:cuda .
#   docker build --file deploy/Dockerfile --target cpu --tag phasesplit:cpu .
#
# docs/containers.md describes the build arguments.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS base
# tini forwards signals and reaps orphans. KubeRay's probes use wget, and our preStop hooks pgrep.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends procps tini wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 phasesplit \
    && install --directory --owner phasesplit --group phasesplit /models /cache

# There is no virtual environment, because KubeRay may start a login shell, which resets PATH.
# The dependencies have their own layers, so that a change to the source does not reinstall them.
WORKDIR /src
COPY constraints.txt ./
# PyPI's torch brings the CUDA libraries, so no CUDA base image is needed.
ARG TORCH_INDEX_URL=""
RUN pip install --no-cache-dir --constraint constraints.txt --no-deps \
    ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch
COPY pyproject.toml ./
RUN python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; print(*p['dependencies'], *p['optional-dependencies']['tracing'], sep='\n')" > requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt
COPY . .
RUN pip install --no-cache-dir --no-deps .

WORKDIR /home/phasesplit
# /models holds downloaded weights, and /cache compiled kernels.
ENV HF_HOME=/models XDG_CACHE_HOME=/cache PYTHONUNBUFFERED=1
EXPOSE 8000 50051 50061
ENTRYPOINT ["tini", "--", "phasesplit"]
CMD ["--help"]

FROM base AS cpu
USER 1000:1000

FROM base AS cuda
# Triton compiles a launcher for each kernel when a worker first starts.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# Some clusters, such as GKE, mount the driver's libraries in /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    TRITON_CACHE_DIR=/cache/triton
USER 1000:1000
