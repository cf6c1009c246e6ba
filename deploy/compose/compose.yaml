# A hub, its database and a worker on one machine. docs/deploy.md has the commands.
name: lazaret

x-lazaret: &lazaret
  image: lazaret
  pull_policy: never
  restart: unless-stopped
  user: "65532:65532"
  read_only: true
  cap_drop: [ALL]
  ulimits:
    nofile: 524288
    core: 0

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    user: postgres
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    shm_size: 256m
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put it in .env}
      LAZARET_DATABASE_PASSWORD: ${LAZARET_DATABASE_PASSWORD:?put it in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./postgres.sql:/docker-entrypoint-initdb.d/lazaret.sql:ro
    tmpfs: [/tmp, "/var/run/postgresql:mode=1777"]
    networks: [database]
    healthcheck:
      # Over TCP, on which it does not listen until it has been set up.
      test: [CMD, pg_isready, --host, 127.0.0.1]
      interval: 5s
      start_period: 1m

  hub:
    <<: *lazaret
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    command: [serve]
    security_opt: [no-new-privileges:true]
    environment:
      PGPASSWORD: ${LAZARET_DATABASE_PASSWORD:?put it in .env}
    volumes:
      - hub:/var/lib/lazaret/hub
      - hub-tmp:/tmp
      - ./hub:/etc/lazaret:ro
    ports: ["127.0.0.1:7420:7420"]
    networks: [outside, database, workers]
    depends_on:
      postgres:
        condition: service_healthy
    healthcheck:
      test: [CMD, curl, --fail, --silent, --show-error, --noproxy, "*", "http://127.0.0.1:7420/healthz"]
      interval: 5s
      start_period: 10m
    stop_grace_period: 90s

  worker:
    <<: *lazaret
    command: [worker]
    working_dir: /var/lib/lazaret/worker
    hostname: worker
    # The last three let it make sandboxes; see docs/sandbox.md.
    security_opt:
      - no-new-privileges:true
      - seccomp=../seccomp/lazaret.json
      - systempaths=unconfined
      - apparmor=unconfined
    environment:
      LAZARET_JOIN_TOKEN: ${LAZARET_JOIN_TOKEN:-}
    volumes:
      - worker:/var/lib/lazaret/worker
      - worker-tmp:/tmp
      - ./worker:/etc/lazaret:ro
    networks: [workers]
    # It has no cgroup to divide, so these are the only hard limits on its sandboxes.
    mem_limit: 9g
    pids_limit: 4096
    # It stops first, and so drains while the hub still serves.
    depends_on: [hub]
    stop_grace_period: 330s

networks:
  outside:
  database:
    internal: true
  workers:
    internal: true

volumes:
  postgres:
  hub:
  hub-tmp:
  worker:
  worker-tmp:
