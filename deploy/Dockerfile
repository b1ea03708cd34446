# From the checkout's root: docker build -f deploy/Dockerfile -t aenv .
FROM debian:12-slim AS build
# Debian keeps one version of each package, so a pinned one would soon be gone.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /source/
COPY guest /source/guest
COPY aenv_cli /source/aenv_cli
RUN python3 -m venv /opt/aenv && /opt/aenv/bin/pip install --no-cache-dir /source

FROM debian:12-slim
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates e2fsprogs fuse3 mmdebstrap nftables python3 qemu-system-arm qemu-system-x86 \
        tini util-linux \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/aenv /opt/aenv
COPY deploy/entrypoint.sh /opt/aenv/bin/entrypoint.sh
ENV PATH=/opt/aenv/bin:$PATH AENV_HOME=/var/lib/aenv/home XDG_CACHE_HOME=/var/lib/aenv/cache
VOLUME /var/lib/aenv
EXPOSE 8000
# The VMMs and the storage process are not the node's children for good, so something must reap them.
ENTRYPOINT ["tini", "--", "entrypoint.sh"]
CMD ["--listen", "0.0.0.0:8000"]
