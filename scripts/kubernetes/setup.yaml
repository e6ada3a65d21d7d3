# The recipe, which the server and the trainer both read, and the trainer's volume. See docs/kubernetes.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: recipe
data:
  recipe.yaml: |
    extends: qwen3
    server:
      extra_args: [--data-parallel-size, "8"]
      states_port: 8815
      concurrency: 256
      in_flight_gb: 32
    store:
      max_gb: 2000
---
# It holds the traffic and the run folder. Both training nodes mount it, and the server does not.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: volume
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 3Ti
