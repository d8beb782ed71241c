# Any image with Python 3.11 or later and its venv module will do.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
ARG PIP_CERT
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY protos protos
COPY rewriters rewriters
COPY service service
RUN python3 -m venv /opt/graphwright \
    && /opt/graphwright/bin/pip install --no-cache-dir --constraint constraints.txt ".[gcs,jax,keras2,litert,s3]"

FROM ${BASE_IMAGE}
COPY --from=build /opt/graphwright /opt/graphwright
# Listening beyond loopback needs TLS and authentication, or GRAPHWRIGHT_INSECURE=1.
ENV PATH=/opt/graphwright/bin:$PATH \
    HOME=/tmp \
    GRAPHWRIGHT_LISTEN=0.0.0.0:50051 \
    GRAPHWRIGHT_HEALTH_LISTEN=127.0.0.1:50052
USER 65532:65532
EXPOSE 50051
HEALTHCHECK --interval=15s --timeout=10s --start-period=90s \
    CMD ["python", "-m", "graphwright._server.probe"]
ENTRYPOINT ["graphwright"]
CMD ["serve"]
