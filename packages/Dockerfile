# From the checkout's root:
#   docker build -f packages/Dockerfile -t moemesh .
#   docker run -p 127.0.0.1:8080:8080 -v models:/models moemesh owner/name:Q4_K_M
FROM node:24-bookworm AS build
COPY . /source
RUN /source/scripts/wheels

FROM debian:bookworm-slim
RUN --mount=from=build,source=/source/build/wheels,target=/wheels \
    apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/moemesh \
    && /opt/moemesh/bin/pip install --no-cache-dir /wheels/*.whl huggingface_hub \
    && useradd --system moemesh && install -d -o moemesh /models
USER moemesh
# The container's own loopback is out of reach, so `docker run -p` says who may connect.
ENV HF_HOME=/models LLAMA_ARG_HOST=0.0.0.0
VOLUME /models
EXPOSE 8080
ENTRYPOINT ["/opt/moemesh/bin/moemesh", "serve"]
