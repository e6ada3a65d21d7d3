# `distill` on two 8-GPU nodes. A pod that is replaced resumes the run. See docs/kubernetes.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 10
  podReplacementPolicy: Failed  # The old pod must have saved, and let go of the run folder.
  template:
    metadata:
      labels: {app: trainer}
    spec:
      subdomain: trainer
      restartPolicy: Never
      terminationGracePeriodSeconds: 600
      automountServiceAccountToken: false
      initContainers:
        # At its first request, `distill` takes a server that is not there for a mistyped URL.
        - name: wait-for-the-server
          image: YOUR_IMAGE
          command:
            - sh
            - -c
            - until curl -fsS -m 10 http://extraction:8000/health; do sleep 10; done
      containers:
        - name: trainer
          image: YOUR_IMAGE
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=trainer-0.trainer
            - --master-port=29500
            - --shutdown-timeout=540
            - -m
            - eagle_train
          args:
            - distill
            - /etc/eagle-train/recipe.yaml
            - --traffic=/mnt/volume/traffic
            - --out=/mnt/volume/run
            - --server=http://extraction:8000
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: extraction, key: api-key}
            - {name: OMP_NUM_THREADS, value: "8"}  # torchrun would give each rank one.
          resources:
            requests: {cpu: "64", memory: 512Gi}
            limits: {memory: 512Gi, nvidia.com/gpu: 8}
          volumeMounts:
            - {name: recipe, mountPath: /etc/eagle-train, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: volume, mountPath: /mnt/volume}
      volumes:
        - name: recipe
          configMap: {name: recipe}
        # NCCL fails in the 64 MB that a container gets by default.
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 32Gi}
        - name: volume
          persistentVolumeClaim: {claimName: volume}
---
# It gives the first pod the name at which the ranks meet.
apiVersion: v1
kind: Service
metadata:
  name: trainer
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: trainer}
