# Three servers, each with a replica of claimward. It needs what `claimward init DIR --kubernetes --replicas 3` writes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../single
  - disruption-budget.yaml
patches:
  - path: statefulset.yaml
configMapGenerator:
  - name: nats-config
    behavior: merge
    files: [topology.conf]
