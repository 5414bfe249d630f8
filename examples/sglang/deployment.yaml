apiVersion: apps/v1
kind: Deployment
metadata:
  name: sglang
spec:
  selector:
    matchLabels: {app: sglang}
  template:
    metadata:
      labels: {app: sglang}
    spec:
      # Else each service in the namespace sets variables here, such as SGLANG_PORT=tcp://...
      enableServiceLinks: false
      # On SIGTERM the waiters are refused at once; running requests get this long.
      terminationGracePeriodSeconds: 120
      containers:
        - name: sglang
          image: sglang-admission
          args:
            - --model-path=HuggingFaceTB/SmolLM2-135M-Instruct
            - --host=0.0.0.0
            - --port=30000
          env:
            - {name: ADMISSION_QUEUE_TIMEOUT, value: 55s}
          resources:
            limits: {nvidia.com/gpu: 1}
          ports:
            - {name: http, containerPort: 30000}
          # No probe waits in the queue, so overload restarts no pod.
          startupProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 90
          # SGLang's own check is also what tells the middleware of a scheduler that hangs.
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          # It fails when the engine is dead, or makes no progress although it has work.
          # With --api-key, SGLang asks for the key on this route: add it under httpHeaders.
          livenessProbe:
            httpGet: {path: /admission/live, port: http}
            timeoutSeconds: 30
            periodSeconds: 30
