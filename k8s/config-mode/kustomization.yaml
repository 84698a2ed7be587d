# Three servers without an operator. It needs what `claimward init DIR --mode config --kubernetes --replicas 3` writes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../replicated
configMapGenerator:
  - name: nats-config
    behavior: merge
    literals:
      - accounts.conf=include ../nats-operator/auth.conf
