# From the repository's root: docker build -f deploy/Dockerfile -t headrace .
# The CUDA libraries come as wheels, so the host needs only its driver and NVIDIA's container toolkit.
FROM python:3.12-slim

# cuda12 for drivers older than 580, and for cards below compute capability 7.5, such as the V100.
ARG EXTRAS=cuda13,molecular,geo,models

# rasterio's wheel links against the system's expat.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libexpat1 \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /opt/headrace/
COPY src /opt/headrace/src
COPY flows /opt/headrace/flows
COPY tasks /opt/headrace/tasks
RUN pip install --no-cache-dir "/opt/headrace[${EXTRAS}]" && rm -rf /opt/headrace

RUN useradd --create-home --uid 1000 headrace && install -d -o headrace /work && install -d -m 1777 /state
USER headrace
ENV DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    HOME=/state \
    PREFECT_HOME=/state/prefect \
    PREFECT_SERVER_UI_STATIC_DIRECTORY=/state/ui \
    HEADRACE_HOME=/state/headrace \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /work
CMD ["headrace", "doctor"]
