# Two replicas with a GPU each. Set `image` to where you pushed deploy/Dockerfile's, and the model in `args`. Then:
#   kubectl create secret generic lockstep --from-literal=api-key=KEY && kubectl apply -f kubernetes.yaml
# The Service has no address of its own, since one would spread a chat's turns over the replicas. Give a router the
# pods' names: lockstep-0.lockstep:8080 and lockstep-1.lockstep:8080.
apiVersion: v1
kind: Service
metadata:
  name: lockstep
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: lockstep
  ports:
    - name: http
      port: 8080
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: lockstep
spec:
  serviceName: lockstep
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: lockstep
  template:
    metadata:
      labels:
        app.kubernetes.io/name: lockstep
    spec:
      # The pause before SIGTERM, then --drain-seconds, and some to spare.
      terminationGracePeriodSeconds: 135
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: lockstep
          image: lockstep
          args: [Qwen/Qwen3.5-0.8B, --parallel, "32", --drain-seconds, "120", --log-format, json]
          env:
            - name: LOCKSTEP_API_KEY
              valueFrom:
                secretKeyRef: {name: lockstep, key: api-key}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            limits:
              nvidia.com/gpu: 1
          # The port opens once the model is downloaded and loaded. This waits two hours for it.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 720
          # There is no liveness probe: after a fatal error the server exits by itself.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /var/lib/lockstep}
  volumeClaimTemplates:
    - metadata:
        name: models
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 200Gi
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lockstep
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: lockstep
