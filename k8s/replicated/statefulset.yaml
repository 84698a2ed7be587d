apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: nats
spec:
  replicas: 3
  # Time for a restarted server's streams to catch up before the next one goes.
  minReadySeconds: 20
  template:
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          # Or a control-plane node would count as one that is still empty.
          nodeTaintsPolicy: Honor
          labelSelector:
            matchLabels:
              app.kubernetes.io/instance: nats
              app.kubernetes.io/component: nats
      containers:
        - name: nats
          volumeMounts:
            - {name: nats-routes, mountPath: /etc/nats-routes, readOnly: true}
      volumes:
        # The server gets this one key of the Secret, and none of claimward's.
        - name: nats-routes
          secret:
            secretName: claimward
            defaultMode: 288 # 0440
            items: [{key: routes.conf, path: routes.conf}]
