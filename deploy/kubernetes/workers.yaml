# The two pools. Each has a headless service, whose DNS name lists its ready pods for the router.
# They differ only in name and size. Add a nodeSelector to give each its own kind of GPU.
apiVersion: v1
kind: Service
metadata:
  name: phasesplit-prefill
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: phasesplit, app.kubernetes.io/component: prefill}
  ports:
    - {name: grpc, port: 50061}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: phasesplit-prefill
spec:
  replicas: 2
  # A worker is stopped only once its replacement has had time to appear in DNS. That takes a
  # spare GPU. Without one, use maxSurge 0 and maxUnavailable 1.
  minReadySeconds: 40
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app.kubernetes.io/name: phasesplit, app.kubernetes.io/component: prefill}
  template:
    metadata:
      labels: {app.kubernetes.io/name: phasesplit, app.kubernetes.io/component: prefill}
    spec:
      terminationGracePeriodSeconds: 70  # More than --drain-timeout.
      # Service links would define variables such as PHASESPLIT_PORT, which look like settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: phasesplit
          args:
            - worker
            - $(MODEL)
            - --host=0.0.0.0
            - --port=50061
            - --cluster-secret-file=/keys/cluster
            - --drain-timeout=60
          envFrom:
            - configMapRef: {name: phasesplit-model}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: phasesplit-keys, key: hf-token, optional: true}
          ports:
            - {name: grpc, containerPort: 50061}
          # The port opens when the model has been downloaded and loaded, which may take 30 minutes.
          # gRPC probes cannot use TLS. With --worker-tls-cert, replace `grpc` with `tcpSocket`.
          startupProbe:
            grpc: {port: 50061}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            grpc: {port: 50061}
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 50061}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 4, memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: weights, mountPath: /models}
            - {name: kernels, mountPath: /cache}
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}  # For NCCL, with --tensor-parallel.
      volumes:
        - name: weights
          persistentVolumeClaim: {claimName: phasesplit-weights}
        - name: kernels
          emptyDir: {}
        - name: keys
          secret:
            secretName: phasesplit-keys
            items:
              - {key: cluster, path: cluster}
        - name: shared-memory
          emptyDir: {medium: Memory}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: phasesplit-prefill
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: phasesplit, app.kubernetes.io/component: prefill}
---
apiVersion: v1
kind: Service
metadata:
  name: phasesplit-decode
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: phasesplit, app.kubernetes.io/component: decode}
  ports:
    - {name: grpc, port: 50061}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: phasesplit-decode
spec:
  replicas: 2
  minReadySeconds: 40
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app.kubernetes.io/name: phasesplit, app.kubernetes.io/component: decode}
  template:
    metadata:
      labels: {app.kubernetes.io/name: phasesplit, app.kubernetes.io/component: decode}
    spec:
      terminationGracePeriodSeconds: 70
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: phasesplit
          args:
            - worker
            - $(MODEL)
            - --host=0.0.0.0
            - --port=50061
            - --cluster-secret-file=/keys/cluster
            - --drain-timeout=60
          envFrom:
            - configMapRef: {name: phasesplit-model}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: phasesplit-keys, key: hf-token, optional: true}
          ports:
            - {name: grpc, containerPort: 50061}
          startupProbe:
            grpc: {port: 50061}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            grpc: {port: 50061}
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 50061}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 4, memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: weights, mountPath: /models}
            - {name: kernels, mountPath: /cache}
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: weights
          persistentVolumeClaim: {claimName: phasesplit-weights}
        - name: kernels
          emptyDir: {}
        - name: keys
          secret:
            secretName: phasesplit-keys
            items:
              - {key: cluster, path: cluster}
        - name: shared-memory
          emptyDir: {medium: Memory}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: phasesplit-decode
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: phasesplit, app.kubernetes.io/component: decode}
