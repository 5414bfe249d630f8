# From the repository's root: docker build -f examples/sglang/Dockerfile -t sglang-admission .
FROM lmsysorg/sglang:latest
COPY pyproject.toml README.md /src/
COPY asgi_admission /src/asgi_admission
RUN python3 -m pip install --no-cache-dir /src
ENTRYPOINT ["asgi-admission", "sglang"]
