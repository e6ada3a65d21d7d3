# An extraction server on one 8-GPU node. The trainer fetches its states over the network. See docs/kubernetes.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: extraction
spec:
  replicas: 1
  strategy:
    type: Recreate  # A rolling update would wait for eight more GPUs.
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {app: extraction}
  template:
    metadata:
      labels: {app: extraction}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: vllm
          image: YOUR_IMAGE
          # It runs the very command that `plan` prints, so the server's layers are always the recipe's.
          command:
            - bash
            - -c
            - |
              set -euo pipefail
              line=$(eagle-train plan /etc/eagle-train/recipe.yaml --json |
                python3 -c 'import json, sys; print(json.load(sys.stdin)["extraction_command"])')
              eval "exec env $line --host 0.0.0.0 --port 8000"
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: extraction, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
            - {name: states, containerPort: 8815}
          startupProbe:  # An hour, to download and load the target.
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "32", memory: 256Gi}
            limits: {memory: 256Gi, nvidia.com/gpu: 8}
          volumeMounts:
            - {name: recipe, mountPath: /etc/eagle-train, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: downloads, mountPath: /root/.cache}
      volumes:
        - name: recipe
          configMap: {name: recipe}
        # States wait here to be fetched, beside vLLM's own queues. Keep it at twice server.in_flight_gb.
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 64Gi}
        - name: downloads  # It outlasts a restart of the container.
          emptyDir: {}
---
# Requests go through the Service. Each answer names the pod's own address, from which its states are fetched.
apiVersion: v1
kind: Service
metadata:
  name: extraction
spec:
  selector: {app: extraction}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# vLLM asks for its key only on some paths, so let nobody but the trainer in.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: extraction
spec:
  podSelector:
    matchLabels: {app: extraction}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: trainer}
      ports:
        - {port: 8000}
        - {port: 8815}
