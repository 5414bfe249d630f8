apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      # Else each service in the namespace sets variables here, such as VLLM_PORT=tcp://...
      enableServiceLinks: false
      # On SIGTERM the waiters are refused at once; running requests get this long.
      terminationGracePeriodSeconds: 120
      containers:
        - name: vllm
          image: vllm-admission
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --host=0.0.0.0
            - --port=8000
            # Without this, SIGTERM leaves running streams silent and open until the pod is killed.
            - --shutdown-timeout=110
          env:
            - {name: ADMISSION_QUEUE_TIMEOUT, value: 55s}
          resources:
            limits: {nvidia.com/gpu: 1}
          ports:
            - {name: http, containerPort: 8000}
          # No probe waits in the queue, so overload restarts no pod.
          startupProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /admission/ready, port: http}
            timeoutSeconds: 10
          # It fails when the engine is dead, or makes no progress although it has work.
          livenessProbe:
            httpGet: {path: /admission/live, port: http}
            timeoutSeconds: 30
            periodSeconds: 30
