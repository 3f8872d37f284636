# docker compose -f deploy/compose.yaml up --build --scale dit=2
name: baton

x-service: &service
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  stop_grace_period: 40s # longer than the 30 s of draining
  read_only: true
  tmpfs: ["/tmp:exec"] # Docker's default is noexec, and compilers load what they build
  volumes: ["cache:/home/baton/.cache"] # with the hub's downloads
  cap_drop: [ALL]

x-environment: &environment # an empty variable counts as unset
  BATON_MODEL: ${BATON_MODEL:-}
  BATON_REVISION: ${BATON_REVISION:-}
  BATON_CLUSTER_TOKEN: ${BATON_CLUSTER_TOKEN:-}
  HF_TOKEN: ${HF_TOKEN:-} # for a gated or private model

services:
  gateway:
    <<: *service
    command: [gateway]
    environment:
      <<: *environment
      BATON_WORKERS: prompt=dns:///ar:50052 image=dns:///dit:50053
      BATON_API_KEY: ${BATON_API_KEY:-}
      BATON_JOBS: ${BATON_JOBS:-} # unset, jobs and their files are in the volume `data`
      BATON_OUTPUTS: ${BATON_OUTPUTS:-}
      AWS_ENDPOINT_URL: ${S3_ENDPOINT_URL:-}
      AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY_ID:-}
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_ACCESS_KEY:-}
    volumes: ["cache:/home/baton/.cache", "data:/home/baton/.local/share/baton"]
    ports: ["${BATON_PUBLISH:-127.0.0.1:50051}:50051", "${BATON_PUBLISH_HTTP:-127.0.0.1:8000}:8000"]
    depends_on: [ar, dit] # so that it drains before they stop. Any order works at the start

  ar: # the model's AR stage or its encoder
    <<: *service
    command: [worker, prompt]
    environment: &worker
      <<: *environment
      BATON_QUANTIZE: ${BATON_QUANTIZE:-}
      BATON_OFFLOAD: ${BATON_OFFLOAD:-}

  dit:
    <<: *service
    command: [worker, image]
    environment: *worker

  postgres: # stores.env turns this profile on, and points the gateway at it
    profiles: [stores]
    image: postgres:15
    restart: unless-stopped
    environment: {POSTGRES_USER: baton, POSTGRES_PASSWORD: "${STORES_PASSWORD:-}"}
    volumes: ["postgres:/var/lib/postgresql/data"]

  s3: # only the S3 port listens outside the container, since the others take no password
    profiles: [stores]
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: [server, -s3, -dir=/data, -ip=127.0.0.1, -s3.ip.bind=0.0.0.0, -s3.port.iceberg=0, -master.telemetry=false]
    environment: {AWS_ACCESS_KEY_ID: baton, AWS_SECRET_ACCESS_KEY: "${STORES_PASSWORD:-}"}
    volumes: ["s3:/data"]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes: ["./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro"]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment: {GF_AUTH_ANONYMOUS_ENABLED: "true"}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./monitoring/grafana-source.yaml:/etc/grafana/provisioning/datasources/baton.yaml:ro
      - ./monitoring/grafana-provider.yaml:/etc/grafana/provisioning/dashboards/baton.yaml:ro
      - ./monitoring/dashboard.json:/dashboards/baton.json:ro

volumes:
  cache: {}
  data: {}
  postgres: {}
  s3: {}
