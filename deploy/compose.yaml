# SPANJUDGE_TOKEN=$(openssl rand -hex 32) docker compose --file deploy/compose.yaml up --detach
services:
  spanjudge:
    build: ..
    init: true
    restart: unless-stopped
    stop_grace_period: 30s
    ports: ["4317:4317", "4318:4318"]
    environment:
      SPANJUDGE_TOKEN: ${SPANJUDGE_TOKEN:?set SPANJUDGE_TOKEN to a long random text}
      OPENAI_API_KEY: ${OPENAI_API_KEY:-}
    volumes:
      - data:/data
      - ./config:/config:ro   # spanjudge.yaml, if you have one

volumes:
  data:
