# The agents that this fleet's delegations may call. Only their names enter workflow history.
# To try one: python -m countermand.testing.a2a --port 9001
agents:
  analyst: {a2a: "http://127.0.0.1:9001"}   # add token_env: ANALYST_TOKEN for a bearer token
  airline: {a2a: "http://127.0.0.1:9002"}
  hotel: {a2a: "http://127.0.0.1:9003"}
  # With no model: acp: [python, -m, countermand.testing.acp, "write:a.txt=hello"]
  coder: {acp: [gemini, --acp], permissions: allow}
  rival: {acp: [gemini, --acp], permissions: allow}
