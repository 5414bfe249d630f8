services:
  # It publishes no port, so no client can go around the proxy.
  llama:
    image: ghcr.io/ggml-org/llama.cpp:server
    command: [--model, /model.gguf, --host, 0.0.0.0, --port, "8080", --parallel, "2", --metrics]
    volumes:
      - ${MODEL:?set MODEL to the absolute path of a GGUF file}:/model.gguf:ro
    restart: unless-stopped

  # It needs no `depends_on`: it answers 502 until the model has loaded.
  proxy:
    build:
      context: ../..
      dockerfile: examples/proxy/Dockerfile
    command: ["http://llama:8080", --host, 0.0.0.0, --port, "8000"]
    ports:
      - 127.0.0.1:8000:8000
    environment:
      ADMISSION_POLICY: fair # share among API keys
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen("http://127.0.0.1:8000/admission/ready")
      interval: 5s
      start_period: 10m
    stop_grace_period: 2m # running requests finish first
    restart: unless-stopped
