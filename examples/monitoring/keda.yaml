apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef:
    name: vllm
  # With no replica, nothing would report the requests that want one.
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A model takes minutes to load, so a replica is not given up for a short lull.
        scaleDown: {stabilizationWindowSeconds: 600}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        # The replicas that would run all present requests at 80% of what each may run now.
        query: >
          avg_over_time((
            sum(admission_in_flight{job="vllm"} + admission_queued{job="vllm"})
            / (0.8 * avg(admission_limit{job="vllm"}))
          )[2m:15s])
        threshold: "1"
        # Missing metrics are an error, not a reason to scale down.
        ignoreNullValues: "false"
