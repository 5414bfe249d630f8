# From the repository's root: docker build -f examples/vllm/Dockerfile -t vllm-admission .
FROM vllm/vllm-openai:latest
COPY pyproject.toml README.md /src/
COPY asgi_admission /src/asgi_admission
RUN python3 -m pip install --no-cache-dir /src
ENTRYPOINT ["sh", "-c", "exec vllm serve \"$@\" --middleware asgi_admission.AdmissionMiddleware", "--"]
