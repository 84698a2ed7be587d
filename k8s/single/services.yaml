apiVersion: v1
kind: Service
metadata:
  name: nats
spec:
  ports:
    - {name: nats, port: 4222, targetPort: nats}
---
# Routes and replicas must reach a server before it is ready, or none would ever be.
apiVersion: v1
kind: Service
metadata:
  name: nats-headless
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
    - {name: nats, port: 4222, targetPort: nats}
    - {name: cluster, port: 6222, targetPort: cluster}
