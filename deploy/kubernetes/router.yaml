# The router, and the service that callers use.
apiVersion: v1
kind: Service
metadata:
  name: phasesplit-router
spec:
  selector: {app.kubernetes.io/name: phasesplit, app.kubernetes.io/component: router}
  ports:
    - {name: http, port: 8000, appProtocol: http}
    - {name: grpc, port: 50051, appProtocol: kubernetes.io/h2c}
---
# For Prometheus. The callers' service has no endpoint while the router has no workers.
apiVersion: v1
kind: Service
metadata:
  name: phasesplit-metrics
spec:
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: phasesplit, app.kubernetes.io/component: router}
  ports:
    - {name: http, port: 8000, appProtocol: http}
---
# A worker serves one router at a time. A StatefulSet of one never starts a second router, which
# would take the workers away while the first is finishing its requests. For more CPU, use
# --frontends and not more replicas.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: phasesplit-router
spec:
  replicas: 1
  serviceName: phasesplit-router
  podManagementPolicy: Parallel  # Otherwise a pod that is not ready would block its own update.
  selector:
    matchLabels: {app.kubernetes.io/name: phasesplit, app.kubernetes.io/component: router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: phasesplit, app.kubernetes.io/component: router}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    spec:
      terminationGracePeriodSeconds: 75  # More than the preStop hook plus --drain-timeout.
      # Service links would define variables such as PHASESPLIT_PORT, which look like settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: phasesplit
          args:
            - router
            - $(MODEL)
            - --served-model-name=$(SERVED_MODEL_NAME)
            - --prefill=dns+phasesplit-prefill:50061
            - --decode=dns+phasesplit-decode:50061
            - --host=0.0.0.0
            - --port=50051
            - --http-port=8000
            - --api-key-file=/keys/api
            - --admin-key-file=/keys/admin
            - --cluster-secret-file=/keys/cluster
            - --drain-timeout=60
          envFrom:
            - configMapRef: {name: phasesplit-model}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: phasesplit-keys, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          # /health answers even with no workers, since a restart would not bring any.
          # With --tls-cert, add `scheme: HTTPS` to each probe.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # Keep serving until load balancers have noticed that the pod is going.
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 2, memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: weights, mountPath: /models}
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - name: weights
          persistentVolumeClaim: {claimName: phasesplit-weights}
        - name: keys
          secret: {secretName: phasesplit-keys}
