# Three nodes, etcd and S3 on one host, on ports 8001 to 8003 of its loopback address.
#
#   export AENV_API_KEY=e2b_$(openssl rand -hex 20) S3_PASSWORD=$(openssl rand -hex 20)
#   docker compose -f deploy/compose.yaml up --build
name: aenv

x-node: &node
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  # For /dev/kvm, FUSE mounts, and each VMM's namespaces and cgroup.
  privileged: true
  restart: unless-stopped
  # A stop pauses the sandboxes and uploads them.
  stop_grace_period: 5m
  depends_on:
    etcd: { condition: service_healthy }
    s3: { condition: service_healthy }
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
    interval: 10s
    start_period: 5m

x-settings: &settings
  AENV_API_KEY: ${AENV_API_KEY:?set it to e2b_ and hexadecimal digits}
  AENV_ETCD: http://etcd:2379
  AENV_STORE: s3://aenv/cluster
  AWS_ENDPOINT_URL: http://s3:9000
  AWS_ACCESS_KEY_ID: aenv
  AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?set it to eight or more characters}
  AWS_DEFAULT_REGION: us-east-1

services:
  etcd:
    image: quay.io/coreos/etcd:v3.5.21
    command:
      - etcd
      - --data-dir=/data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=10m
    restart: unless-stopped
    volumes: [etcd:/data]
    healthcheck:
      test: [CMD, etcdctl, endpoint, health]
      interval: 5s

  s3:
    image: quay.io/minio/minio:RELEASE.2025-04-22T22-12-26Z
    # MinIO takes a folder for a bucket.
    entrypoint: [sh, -c, mkdir -p /data/aenv && exec minio server /data]
    environment:
      MINIO_ROOT_USER: aenv
      MINIO_ROOT_PASSWORD: ${S3_PASSWORD}
    restart: unless-stopped
    volumes: [s3:/data]
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 5s

  node1:
    <<: *node
    hostname: node1
    environment: { <<: *settings, AENV_ADVERTISE: "http://node1:8000" }
    ports: ["127.0.0.1:8001:8000"]
    volumes: [node1:/var/lib/aenv]

  node2:
    <<: *node
    hostname: node2
    environment: { <<: *settings, AENV_ADVERTISE: "http://node2:8000" }
    ports: ["127.0.0.1:8002:8000"]
    volumes: [node2:/var/lib/aenv]

  node3:
    <<: *node
    hostname: node3
    environment: { <<: *settings, AENV_ADVERTISE: "http://node3:8000" }
    ports: ["127.0.0.1:8003:8000"]
    volumes: [node3:/var/lib/aenv]

volumes:
  etcd:
  s3:
  node1:
  node2:
  node3:
