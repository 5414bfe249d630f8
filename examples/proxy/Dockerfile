# From the repository's root: docker build -f examples/proxy/Dockerfile -t admission-proxy .
FROM python:3.12-slim
COPY pyproject.toml README.md /src/
COPY asgi_admission /src/asgi_admission
RUN pip install --no-cache-dir "/src[proxy]"
USER nobody
ENTRYPOINT ["asgi-admission", "proxy"]
