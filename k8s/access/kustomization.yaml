# The way to claimward's API, and who may reach what. The bases include it; beside the Helm chart, apply it yourself.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - service.yaml
  - network-policy.yaml
