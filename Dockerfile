# One image for the workers, the gateway and the simulated agents.
FROM python:3.11-slim

WORKDIR /app
COPY pyproject.toml constraints.txt README.md ./
COPY countermand countermand
RUN pip install --no-cache-dir -c constraints.txt '.[acp,gateway,otel,s3,testing]' \
    && rm -r countermand \
    && useradd --create-home --uid 10001 countermand \
    && install -d -o countermand /data \
    && ln -s /data .countermand

COPY worker.py ./
COPY workflows workflows
COPY activities activities
COPY compensations compensations
COPY dev/demos dev/demos
COPY deploy/countermand.yaml deploy/

USER countermand
CMD ["python", "worker.py"]
