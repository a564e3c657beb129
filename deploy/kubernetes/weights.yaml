# The Hugging Face cache that all pods share, so that the weights are downloaded once.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: phasesplit-weights
spec:
  # Add a storageClassName if the default class cannot be mounted by several nodes.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
