# Rondel for a team: `docker compose up`. See docs/deployment.md.
name: rondel

x-temporal-tools: &temporal-tools
  image: temporalio/admin-tools:1.31.0
  restart: on-failure:5
  entrypoint: [/bin/sh]
  volumes: [./deploy:/deploy:ro]

x-rondel: &rondel
  build: .
  init: true
  restart: unless-stopped
  # SIGTERM lets the calls in flight finish, and a reply can take minutes.
  stop_grace_period: 10m
  extra_hosts: [host.docker.internal:host-gateway]
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  volumes: [./deploy/config.toml:/var/lib/rondel/config.toml:ro]
  depends_on:
    postgres: {condition: service_healthy}
    namespace: {condition: service_completed_successfully}
  environment: &rondel-environment
    TEMPORAL_ADDRESS: temporal:7233
    RONDEL_DATABASE_URL: postgresql://rondel@postgres/rondel
    PGPASSWORD: ${POSTGRES_PASSWORD:-}
    # A name with no value is passed on from your shell or your .env. Add any `api_key_env` of your own.
    RONDEL_MODEL:
    OPENAI_API_KEY:
    OPENAI_BASE_URL:
    ANTHROPIC_API_KEY:
    GEMINI_API_KEY:
    GOOGLE_API_KEY:
    OPENROUTER_API_KEY:
    AZURE_OPENAI_API_KEY:
    AZURE_OPENAI_ENDPOINT:
    OTEL_EXPORTER_OTLP_ENDPOINT:
    OTEL_EXPORTER_OTLP_HEADERS:

services:
  postgres:
    image: postgres:16.10-bookworm
    user: postgres
    restart: unless-stopped
    command: [postgres, -c, max_connections=400]
    environment:
      POSTGRES_USER: rondel
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-}
    ports: ["127.0.0.1:${POSTGRES_PORT:-5432}:5432"]
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      # Over TCP, since the first start runs a passing server on the socket alone.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, rondel]
      interval: 2s
      retries: 60

  schema:
    <<: *temporal-tools
    command: [/deploy/temporal-schema.sh]
    environment:
      SQL_PASSWORD: ${POSTGRES_PASSWORD:-}
    depends_on:
      postgres: {condition: service_healthy}

  temporal:
    image: temporalio/server:1.31.0
    restart: unless-stopped
    environment:
      DB: postgres12
      POSTGRES_SEEDS: postgres
      DB_PORT: 5432
      POSTGRES_USER: rondel
      POSTGRES_PWD: ${POSTGRES_PASSWORD:-}
      BIND_ON_IP: 0.0.0.0
      NUM_HISTORY_SHARDS: 64 # It can never be changed afterwards.
      DYNAMIC_CONFIG_FILE_PATH: /deploy/temporal-tuning.yaml
      LOG_LEVEL: warn
    ports: ["127.0.0.1:${TEMPORAL_PORT:-7233}:7233"]
    volumes: [./deploy:/deploy:ro]
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "7233"]
      interval: 2s
      retries: 90
    depends_on:
      schema: {condition: service_completed_successfully}

  namespace:
    <<: *temporal-tools
    command: [/deploy/temporal-namespace.sh]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    depends_on:
      temporal: {condition: service_healthy}

  temporal-ui:
    image: temporalio/ui:2.49.1
    restart: unless-stopped
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    ports: ["127.0.0.1:${TEMPORAL_UI_PORT:-8233}:8080"]
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "8080"]
      interval: 10s
    depends_on:
      namespace: {condition: service_completed_successfully}

  # It publishes no port, so `--scale worker=5` works. Its health check is in the image.
  worker:
    <<: *rondel
    deploy: {replicas: 2}

  # The page and the HTTP API. `docker compose logs web` shows the link that signs you in.
  web:
    <<: *rondel
    command: [serve, --host, 0.0.0.0, --port, "8765"]
    ports: ["127.0.0.1:8765:8765"]
    environment:
      <<: *rondel-environment
      RONDEL_API_TOKEN:

volumes:
  postgres:
