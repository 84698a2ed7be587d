# Whatever is not listed is closed, such as the servers' monitoring port, which has no authentication.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: nats
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: nats
      app.kubernetes.io/instance: nats
      app.kubernetes.io/component: nats
  policyTypes: [Ingress]
  ingress:
    # NATS clients, from anywhere.
    - ports: [{port: 4222}]
    # Routes, from the other servers.
    - ports: [{port: 6222}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: nats
              app.kubernetes.io/instance: nats
              app.kubernetes.io/component: nats
    # The API, from labelled pods of this namespace.
    - ports: [{port: 4291}]
      from:
        - podSelector:
            # Not matchLabels, to which a base would add the NATS pods' own labels.
            matchExpressions: [{key: claimward-client, operator: In, values: ["true"]}]
    # Metrics, from the namespace that Prometheus is in.
    - ports: [{port: 4292}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
