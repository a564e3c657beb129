# A Ray cluster that runs `phasesplit serve` as soon as it is up. It needs KubeRay 1.6 or later,
# and ../kubernetes/weights.yaml. docs/containers.md has the steps.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: phasesplit
spec:
  entrypoint: >-
    phasesplit serve meta-llama/Llama-3.1-8B-Instruct --served-model-name llm
    --prefill 2 --decode 4 --max-prefill 4 --max-decode 8
    --host 0.0.0.0 --port 50051 --http-port 8000
    --api-key-file /keys/api --admin-key-file /keys/admin
    --startup-timeout 1800 --drain-timeout 60
  # The job is submitted from the head's pod, so there is no other pod whose eviction could end it.
  submissionMode: SidecarMode
  backoffLimit: 1000  # If the job or the head fails, KubeRay starts a new cluster.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        metadata:
          labels: {app.kubernetes.io/name: phasesplit, app.kubernetes.io/component: ray-head}
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 80  # More than RAY_JOB_STOP_WAIT_TIME_S.
          # Service links would define variables such as PHASESPLIT_PORT, which look like settings.
          enableServiceLinks: false
          securityContext: &pod-security
            runAsNonRoot: true
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: head
              image: &image phasesplit:cuda  # Your image, with its registry.
              env:
                # More than --drain-timeout. By default, Ray kills a stopping job after 3 s.
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "70"}
                # By default, Ray runs actors at nice 15.
                - &niceness {name: RAY_worker_niceness, value: "0"}
                - name: HF_TOKEN  # `serve` passes it on to the workers.
                  valueFrom:
                    secretKeyRef: {name: phasesplit-keys, key: hf-token, optional: true}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: http, containerPort: 8000}
                - {name: grpc, containerPort: 50051}
              # These probe Ray and not the router, because the job is submitted to a ready head.
              startupProbe:
                httpGet: {path: /api/gcs_healthz, port: 8265}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 60
              readinessProbe:
                httpGet: {path: /api/gcs_healthz, port: 8265}
                timeoutSeconds: 5
              livenessProbe:
                httpGet: {path: /api/gcs_healthz, port: 8265}
                timeoutSeconds: 5
                failureThreshold: 12
              # When the RayJob is deleted, KubeRay stops the job and then deletes the pods at once.
              # This keeps each pod until its actors have finished their requests and exited.
              lifecycle: &wait-for-actors
                preStop:
                  exec:
                    command:
                      - sh
                      - -c
                      - while pgrep -f '^ray::(Router|Worker)Actor'; do sleep 1; done > /dev/null
              resources:
                limits: {cpu: 4, memory: 16Gi}
              securityContext: &container-security
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - &weights-mount {name: weights, mountPath: /models}
                - {name: keys, mountPath: /keys, readOnly: true}
          volumes:
            - &weights
              name: weights
              persistentVolumeClaim: {claimName: phasesplit-weights}
            - name: keys
              secret: {secretName: phasesplit-keys}
    # The pools begin empty, and Ray's autoscaler adds a pod for each worker that `serve` starts.
    workerGroupSpecs:
      - groupName: prefill
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {resources: '"{\"prefill\": 1}"'}
        template:
          spec:
            # nodeSelector: {node.kubernetes.io/instance-type: p5.4xlarge}
            restartPolicy: Never
            terminationGracePeriodSeconds: 80
            enableServiceLinks: false
            securityContext: *pod-security
            containers: &worker-containers
              - name: worker
                image: *image
                env: [*niceness]
                startupProbe:
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
                  periodSeconds: 5
                  timeoutSeconds: 5
                  failureThreshold: 60
                readinessProbe:
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
                  timeoutSeconds: 5
                livenessProbe:
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
                  timeoutSeconds: 5
                  failureThreshold: 12
                lifecycle: *wait-for-actors
                resources:
                  limits: {cpu: 8, memory: 64Gi, nvidia.com/gpu: 1}
                securityContext: *container-security
                volumeMounts: [*weights-mount]
            volumes: [*weights]
      - groupName: decode
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {resources: '"{\"decode\": 1}"'}
        template:
          spec:
            # nodeSelector: {node.kubernetes.io/instance-type: g6e.4xlarge}
            restartPolicy: Never
            terminationGracePeriodSeconds: 80
            enableServiceLinks: false
            securityContext: *pod-security
            containers: *worker-containers
            volumes: [*weights]
---
# For callers. Unlike the service that KubeRay makes, it leaves out Ray's own ports.
apiVersion: v1
kind: Service
metadata:
  name: phasesplit-router
spec:
  selector: {app.kubernetes.io/name: phasesplit, app.kubernetes.io/component: ray-head}
  ports:
    - {name: http, port: 8000, appProtocol: http}
    - {name: grpc, port: 50051, appProtocol: kubernetes.io/h2c}
---
# For Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: phasesplit-metrics
spec:
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: phasesplit, app.kubernetes.io/component: ray-head}
  ports:
    - {name: http, port: 8000, appProtocol: http}
