services:
  default:
    image: debian:12-slim
    command: sleep infinity
    init: true
    depends_on:
      keeper:
        condition: service_healthy
  keeper:
    image: busybox
    command: nc -ll -p 7000 -e echo ${SAMPLE_METADATA_WORD-none}
    init: true
    healthcheck:
      test: netstat -ltn | grep -q :7000
      interval: 1s
      retries: 120
networks:
  default:
    internal: true
