# A fleet on one machine:  GATEWAY_TOKEN=$(openssl rand -hex 16) docker compose up --build
# Temporal has no auth here, so every port is published on loopback only.
name: countermand

x-ours: &ours
  build: .
  init: true
  restart: unless-stopped
  volumes: ["data:/data"]

x-fleet: &fleet
  TEMPORAL_ADDRESS: temporal:7233
  COUNTERMAND_CONFIG: deploy/countermand.yaml
  COUNTERMAND_LOG_FORMAT: json

x-healthy: &healthy {interval: 5s, timeout: 5s, retries: 24}

x-probe: &probe "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], timeout=4)"

x-database: &database
  POSTGRES_USER: temporal
  POSTGRES_PASSWORD: &password ${POSTGRES_PASSWORD:-temporal}

services:
  postgres:
    image: postgres:16
    restart: unless-stopped
    environment: *database
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *healthy
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, temporal]

  schema:
    image: temporalio/admin-tools:1.31.0
    depends_on: {postgres: {condition: service_healthy}}
    environment: {SQL_PLUGIN: postgres12, SQL_HOST: postgres, SQL_PORT: 5432, SQL_USER: temporal, SQL_PASSWORD: *password}
    entrypoint: [/bin/sh, -ec]
    command:
      - |
        for pair in temporal:temporal temporal_visibility:visibility; do
          tool="temporal-sql-tool --db $${pair%:*}"
          update="$$tool update-schema -d /etc/temporal/schema/postgresql/v12/$${pair#*:}/versioned"
          # The update fails only on a database that has not been set up.
          $$update || { $$tool create; $$tool setup-schema -v 0.0; $$update; }
        done

  temporal:
    image: temporalio/server:1.31.0
    restart: unless-stopped
    depends_on: {schema: {condition: service_completed_successfully}}
    environment:
      DB: postgres12
      DB_PORT: 5432
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: *password
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: /etc/temporal/config/dynamicconfig/countermand.yaml
    volumes: ["./deploy/temporal.yaml:/etc/temporal/config/dynamicconfig/countermand.yaml:ro"]
    ports: ["127.0.0.1:7233:7233"]
    healthcheck:
      <<: *healthy
      test: [CMD, nc, -z, 127.0.0.1, "7233"]

  namespace:
    image: temporalio/admin-tools:1.31.0
    depends_on: {temporal: {condition: service_healthy}}
    environment: {TEMPORAL_ADDRESS: "temporal:7233"}
    entrypoint: [/bin/sh, -ec]
    command:
      - |
        for attempt in $$(seq 60); do
          temporal operator namespace describe -n default >/dev/null && exit
          temporal operator namespace create -n default --retention 720h || true
          sleep 2
        done
        exit 1

  ui:
    image: temporalio/ui:2.49.1
    restart: unless-stopped
    depends_on: {temporal: {condition: service_healthy}}
    environment: {TEMPORAL_ADDRESS: "temporal:7233", TEMPORAL_NOTIFY_ON_NEW_VERSION: "false"}
    ports: ["127.0.0.1:8233:8080"]

  worker:
    <<: *ours
    command: [python, worker.py]
    deploy: {replicas: 2}
    depends_on: {namespace: {condition: service_completed_successfully}}
    environment:
      <<: *fleet
      COUNTERMAND_METRICS: 0.0.0.0:9464
      BANK_URL: http://bank:9100
    # A worker drains for up to 30 s.
    stop_grace_period: 45s
    healthcheck:
      <<: *healthy
      test: [CMD, python, -c, *probe, "http://127.0.0.1:9464/metrics"]

  gateway:
    <<: *ours
    command: [countermand, gateway, workflows, --host, 0.0.0.0, --port, "8080"]
    depends_on: {namespace: {condition: service_completed_successfully}}
    environment:
      <<: *fleet
      GATEWAY_TOKEN: ${GATEWAY_TOKEN:?set GATEWAY_TOKEN to a secret of your choice}
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      <<: *healthy
      test: [CMD, python, -c, *probe, "http://127.0.0.1:8080/readyz"]

  analyst:
    <<: *ours
    command: [python, -m, countermand.testing.a2a, --host, 0.0.0.0, --port, "9001", --chunks, "240", --quick, acme]
    healthcheck:
      <<: *healthy
      test: [CMD, python, -c, *probe, "http://127.0.0.1:9001/.well-known/agent-card.json"]

  airline:
    <<: *ours
    command: [python, -m, countermand.testing.a2a, --host, 0.0.0.0, --port, "9002", --chunks, "4"]
    healthcheck:
      <<: *healthy
      test: [CMD, python, -c, *probe, "http://127.0.0.1:9002/.well-known/agent-card.json"]

  hotel:
    <<: *ours
    command: [python, -m, countermand.testing.a2a, --host, 0.0.0.0, --port, "9003", --chunks, "4"]
    healthcheck:
      <<: *healthy
      test: [CMD, python, -c, *probe, "http://127.0.0.1:9003/.well-known/agent-card.json"]

  bank:
    <<: *ours
    command: [python, -m, dev.demos.bank, --host, 0.0.0.0, --port, "9100"]
    ports: ["127.0.0.1:9100:9100"]
    healthcheck:
      <<: *healthy
      test: [CMD, python, -c, *probe, "http://127.0.0.1:9100/balance"]

volumes:
  postgres:
  data:
