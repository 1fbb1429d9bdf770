name: sortyard

services:
  sortyard:
    image: sortyard:0.1.0
    pull_policy: build
    build:
      context: ..
      args:
        CUDA: ${CUDA:-cu13}
    restart: unless-stopped
    # Keys travel in the clear without TLS, so only this machine may call.
    ports: ["127.0.0.1:8000:8000"]
    environment:
      SORTYARD_DEVICE: cuda
      SORTYARD_API_KEYS_FILE: /run/secrets/api-keys
      SORTYARD_DRAIN_TIMEOUT: "25"
    stop_grace_period: 40s
    secrets: [api-keys]
    volumes:
      - state:/var/lib/sortyard
      - cache:/var/cache/sortyard
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Docker's default driver never rotates.
    logging:
      driver: local
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

secrets:
  api-keys:
    # Mounted with its owner and mode, so user 10001 must be able to read it.
    file: ${KEYS_FILE:-/etc/sortyard/api-keys}

volumes:
  state:
  cache:
