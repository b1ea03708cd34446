services:
  main:
    depends_on:
      keeper:
        condition: service_healthy
  keeper:
    image: busybox
    command: nc -ll -p 7000 -e echo fork
    healthcheck:
      test: netstat -ltn | grep -q :7000
      interval: 1s
      retries: 120
