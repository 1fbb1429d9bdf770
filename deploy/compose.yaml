name: sortyard

# What the services of the profile share. They name no image, because builds that write one tag at once can clash.
x-cluster: &cluster
  profiles: [cluster]
  pull_policy: build
  build:
    context: ..
    args:
      CUDA: ${CUDA:-cu13}
  restart: unless-stopped
  networks: [dask]
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

x-tls: &tls
  DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "True"
  DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /run/secrets/ca.crt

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

  cluster-server:
    <<: *cluster
    depends_on: [scheduler, worker]
    # Not 8000, because the service above belongs to every profile.
    ports: ["127.0.0.1:8001:8000"]
    networks: [default, dask]
    environment:
      <<: *tls
      DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT: /run/secrets/client.crt
      DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY: /run/secrets/client.key
      SORTYARD_CLUSTER: tls://scheduler:8786
      # The card is the worker's.
      SORTYARD_DEVICE: cpu
      SORTYARD_DATA_ROOT: /srv/sortyard
      SORTYARD_API_KEYS_FILE: /run/secrets/api-keys
      SORTYARD_DRAIN_TIMEOUT: "25"
    stop_grace_period: 40s
    secrets: [api-keys, ca.crt, client.crt, client.key]
    volumes:
      - ${DATA_DIR:-data}:/srv/sortyard
      - cluster-state:/var/lib/sortyard

  scheduler:
    <<: *cluster
    entrypoint: [/opt/sortyard/bin/dask]
    command: [scheduler, --protocol=tls, --port=8786, --no-dashboard, "--dashboard-address=127.0.0.1:8787"]
    environment:
      <<: *tls
      DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT: /run/secrets/scheduler.crt
      DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY: /run/secrets/scheduler.key
      DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES: "[]"
    secrets: [ca.crt, scheduler.crt, scheduler.key]
    # Dask makes a scratch folder at start.
    tmpfs: [/tmp]
    # The image's check asks for /readyz, which only a server has.
    healthcheck:
      disable: true

  # One for each card. Replicas would all get the same one.
  worker:
    <<: *cluster
    command: [worker, "tls://scheduler:8786"]
    environment:
      <<: *tls
      DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT: /run/secrets/worker.crt
      DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY: /run/secrets/worker.key
      SORTYARD_DEVICE: cuda
      SORTYARD_DATA_ROOT: /srv/sortyard
    secrets: [ca.crt, worker.crt, worker.key]
    # Scratch files go to the image's anonymous volume, so that a copy of this service has its own.
    volumes:
      - ${DATA_DIR:-data}:/srv/sortyard
      - cache:/var/cache/sortyard
    healthcheck:
      disable: true
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["0"]
              capabilities: [gpu]

networks:
  # Whoever reaches a scheduler or a worker can run code on it.
  dask:
    internal: true

secrets:
  api-keys:
    # Mounted with its owner and mode, so user 10001 must be able to read it.
    file: ${KEYS_FILE:-/etc/sortyard/api-keys}
  # cluster/make-certificates writes these. Only the profile needs them.
  ca.crt:
    file: cluster/tls/ca.crt
  client.crt:
    file: cluster/tls/client.crt
  client.key:
    file: cluster/tls/client.key
  scheduler.crt:
    file: cluster/tls/scheduler.crt
  scheduler.key:
    file: cluster/tls/scheduler.key
  worker.crt:
    file: cluster/tls/worker.crt
  worker.key:
    file: cluster/tls/worker.key

volumes:
  state:
  cache:
  cluster-state:
  data:
