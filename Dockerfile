ARG BASE=python:3.13-slim

FROM ${BASE} AS build
# cu13, cu12 or cpu
ARG CUDA=cu13
# true installs from build/wheels alone, which `make wheels` fills.
ARG OFFLINE=false
WORKDIR /src
COPY . .
RUN sh deploy/install-in-image "$CUDA" "$OFFLINE"

FROM ${BASE}
# python:slim ships its standard library without bytecode, and a read-only root can keep none.
RUN python3 -m compileall -q -j 0 -x '/(tests?|site-packages|idlelib|tkinter|turtledemo)/' \
        "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && groupadd --gid 10001 sortyard \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /nonexistent --shell /usr/sbin/nologin sortyard \
    && install -d -o 10001 -g 10001 /var/cache/sortyard /var/lib/sortyard /srv/sortyard
COPY --from=build /opt/sortyard /opt/sortyard
# Importing CuPy fails unless its cache folder exists or can be made.
ENV PATH=/opt/sortyard/bin:$PATH \
    CUPY_CACHE_DIR=/var/cache/sortyard \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    SORTYARD_HOST=0.0.0.0 \
    SORTYARD_LOG_FORMAT=json \
    SORTYARD_CACHE_DIR=/var/cache/sortyard \
    SORTYARD_STATE_DIR=/var/lib/sortyard
VOLUME ["/var/cache/sortyard", "/var/lib/sortyard"]
# Numeric, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
EXPOSE 8000
# The first start on a card compiles the kernels.
HEALTHCHECK --interval=10s --timeout=5s --start-period=180s --retries=6 \
    CMD ["/opt/sortyard/bin/python", "-I", "-S", "/opt/sortyard/healthcheck.py"]
ENTRYPOINT ["/opt/sortyard/bin/sortyard"]
CMD ["serve"]
