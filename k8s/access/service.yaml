apiVersion: v1
kind: Service
metadata:
  name: claimward
spec:
  # A pod is ready when its server is, and the API is needed most when that is not so.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: nats
    app.kubernetes.io/instance: nats
    app.kubernetes.io/component: nats
  ports:
    - {name: api, port: 4291, targetPort: 4291}
