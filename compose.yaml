# The service and a worker on PostgreSQL. Put toolpost.toml in ./app, and in .env its variables,
# TOOLPOST_TOKEN and a POSTGRES_PASSWORD of letters and digits.
x-toolpost: &toolpost
  build: .
  env_file: .env
  environment:
    TOOLPOST_STORE: postgresql://postgres:${POSTGRES_PASSWORD:?}@postgres/postgres
  volumes: ["./app:/app:ro"]
  stop_grace_period: 90s

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: ["journal:/var/lib/postgresql/data"]
    restart: unless-stopped
    healthcheck:
      test: ["CMD", "pg_isready", "--host", "127.0.0.1"]
      interval: 2s
      retries: 30
  migrate:
    <<: *toolpost
    command: ["migrate"]
    depends_on:
      postgres: { condition: service_healthy }
  serve:
    <<: *toolpost
    ports: ["127.0.0.1:8000:8000"]
    restart: unless-stopped
    depends_on:
      migrate: { condition: service_completed_successfully }
  worker:
    <<: *toolpost
    command: ["worker", "/app/toolpost.toml"]
    restart: unless-stopped
    depends_on:
      migrate: { condition: service_completed_successfully }

volumes:
  journal:
