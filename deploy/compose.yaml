# A server for this machine alone: `docker compose -f deploy/compose.yaml up`.
services:
  graphwright:
    build: ..
    init: true
    read_only: true
    # A tmpfs would count towards the limit of memory.
    volumes: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # The server takes its workers and its budgets of memory from these.
    cpus: 2
    mem_limit: 16g
    stop_grace_period: 5m
    restart: unless-stopped
    # Published on loopback only, which is what makes it safe to go without TLS.
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:9090:9090"]
    environment:
      GRAPHWRIGHT_INSECURE: "1"
      GRAPHWRIGHT_METRICS_LISTEN: 0.0.0.0:9090
      GRAPHWRIGHT_MAX_SECONDS: "280"
