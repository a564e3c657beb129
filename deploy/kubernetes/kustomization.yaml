# A router and two pools of workers, without Ray. docs/containers.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - weights.yaml
  - workers.yaml
  - router.yaml
images:
  - name: phasesplit
    newName: phasesplit  # Your image, with its registry.
    newTag: cuda
configMapGenerator:
  - name: phasesplit-model
    literals:
      # Add @COMMIT, so that a worker that starts later loads the same files.
      - MODEL=meta-llama/Llama-3.1-8B-Instruct
      - SERVED_MODEL_NAME=llm
