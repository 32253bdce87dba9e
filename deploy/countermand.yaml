# The config of the fleet in docker-compose.yml.
agents:
  analyst: {a2a: "http://analyst:9001"}
  airline: {a2a: "http://airline:9002"}
  hotel: {a2a: "http://hotel:9003"}
store: {folder: /data/store}
objective: {stop: 2s, settle: 30s}
gateway:
  keys:
    - {principal: operator, token_env: GATEWAY_TOKEN, scopes: ["agents:run", "agents:read"]}
