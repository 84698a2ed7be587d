# One nats-server with claimward beside it. It needs what `claimward init DIR --kubernetes` writes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - statefulset.yaml
  - services.yaml
  - ../access
configMapGenerator:
  - name: nats-config
    files: [nats.conf, accounts.conf, topology.conf]
# The labels of a release of the official chart that is named nats, so that ../access and ../monitoring serve both.
labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/name: nats
      app.kubernetes.io/instance: nats
      app.kubernetes.io/component: nats
