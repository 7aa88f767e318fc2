# From the top of the repository: docker build -f examples/kubernetes/Dockerfile -t task-operator:local .
FROM python:3.12-slim
COPY pyproject.toml README.md LICENSE* /holdoff/
COPY policies /holdoff/policies
COPY src /holdoff/src
RUN pip install --no-cache-dir "/holdoff[kopf]" opentelemetry-exporter-prometheus
WORKDIR /operator
COPY examples/kubernetes/task_operator.py examples/kubernetes/permissions.py examples/kubernetes/deployment.yaml ./
USER 65534
