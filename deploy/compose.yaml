# agentdebug for a team: see docs/deployment.md. Values come from .env in this folder.
name: agentdebug

x-environment: &environment
  AGENTDEBUG_URL: ${AGENTDEBUG_URL:?the address that people open}
  AGENTDEBUG_CONFIG: /etc/agentdebug.toml
  AGENTDEBUG_DATABASE_URL: postgresql://agentdebug:${POSTGRES_PASSWORD:?make one with openssl rand -hex 32}@postgres/agentdebug
  AGENTDEBUG_BROKER_URL: redis://redis
  AGENTDEBUG_SECRET_KEY: ${AGENTDEBUG_SECRET_KEY:?make one with openssl rand -hex 32}
  AGENTDEBUG_AUDIT_KEY: ${AGENTDEBUG_AUDIT_KEY:?make one with openssl rand -hex 32}
  AGENTDEBUG_LOG_LEVEL: info
  SOURCE_READ_URL: ${SOURCE_READ_URL:?the checkpoint database, with a role that can only read}
  LANGGRAPH_AES_KEY: ${LANGGRAPH_AES_KEY:-}

x-agentdebug: &agentdebug
  image: agentdebug-with-agent
  pull_policy: never
  init: true
  restart: unless-stopped
  stop_grace_period: 60s # a worker drains
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: ["./agentdebug.toml:/etc/agentdebug.toml:ro"]
  environment: *environment
  depends_on:
    migrate: { condition: service_completed_successfully }
    redis: { condition: service_started }

services:
  migrate:
    <<: *agentdebug
    build:
      context: ..
      target: with-agent
      additional_contexts:
        agent: ${AGENT_DIR:?the folder of langgraph.json}
    command: [migrate]
    restart: "no"
    depends_on:
      postgres: { condition: service_healthy }

  web:
    <<: *agentdebug
    command: [serve, --host, 0.0.0.0, --port, "8765", --no-link, --processes, "3"] # its cores, and one more
    ports: ["127.0.0.1:8765:8765"] # for the proxy that ends TLS
    environment:
      <<: *environment
      # A proxy on the host arrives from the gateway of Docker's network.
      AGENTDEBUG_PROXIES: ${AGENTDEBUG_PROXIES:-10.254.87.1}
      AGENTDEBUG_HSTS_SECONDS: ${AGENTDEBUG_HSTS_SECONDS:-}
      OIDC_CLIENT_SECRET: ${OIDC_CLIENT_SECRET:-}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8765/healthz', timeout=4)"]
      interval: 10s
      start_period: 30s

  index:
    <<: *agentdebug
    command: [worker, --queues, index]
    cpu_shares: 335 # niceness counts only inside a container

  sandbox:
    <<: *agentdebug
    command: [worker, --queues, sandbox]
    cpu_shares: 335

  # The only service with the write credentials and the agent's own secrets.
  production:
    <<: *agentdebug
    command: [worker, --queues, production]
    env_file: [production.env]

  postgres:
    image: postgres:17
    command: [postgres, -c, max_connections=200]
    restart: unless-stopped
    environment:
      POSTGRES_USER: agentdebug
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?make one with openssl rand -hex 32}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, agentdebug]
      interval: 2s
      retries: 30

  # It only wakes workers, so it keeps nothing.
  redis:
    image: redis:8
    restart: unless-stopped
    command: [redis-server, --save, "", --appendonly, "no"]

# Fixed, so that the gateway alone is trusted: a client inside a trusted network could name any address as its own.
networks:
  default:
    ipam:
      config: [{ subnet: 10.254.87.0/24, gateway: 10.254.87.1 }]

volumes:
  database:
