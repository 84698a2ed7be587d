# A Job that applies the documents in the ConfigMap claimward-access. docs/how-to/apply.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - job.yaml
