# docker compose -f docker/compose.yaml up --build
name: conveyor-pg

x-app: &app
  build:
    context: ..
    dockerfile: docker/Dockerfile
  environment:
    CONVEYOR_DATABASE_URL: postgresql://app:${POSTGRES_PASSWORD:-example}@postgres/app

services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: app
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-example}
    volumes:
      - data:/var/lib/postgresql
    healthcheck:
      # Over TCP: the image's first, temporary server listens on a socket only.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, app]
      interval: 1s
      retries: 60

  migrate:
    <<: *app
    command: [migrate]
    depends_on:
      postgres:
        condition: service_healthy

  worker:
    <<: *app
    command: [worker, "examples.emails:worker", --port, "9464"]
    healthcheck:
      # The image has no curl, and http.client ignores any proxy in the environment.
      test:
        - CMD
        - python
        - -c
        - |
          import http.client, sys
          probe = http.client.HTTPConnection("127.0.0.1", 9464, timeout=4)
          probe.request("GET", "/live")
          reply = probe.getresponse()
          print(reply.read().decode(), end="")
          sys.exit(reply.status != 200)
      interval: 10s
      timeout: 5s
      start_period: 10s
    restart: unless-stopped
    stop_grace_period: 30s # Docker's 10 s would cut the worker's own 20 s short
    depends_on:
      migrate:
        condition: service_completed_successfully

volumes:
  data:
