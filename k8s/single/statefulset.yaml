apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: nats
spec:
  replicas: 1
  serviceName: nats-headless
  # No server of a cluster is ready before JetStream has a quorum.
  podManagementPolicy: Parallel
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # 30 s of lame duck, and then claimward's last writes.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 65533
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: claimward
          image: example.invalid/claimward
          # A native sidecar: nats-server starts after its startup probe has passed, and it stops after nats-server.
          restartPolicy: Always
          args: [serve, --config, /etc/claimward/claimward.toml, --log-format, json]
          # For commands that are run in this container.
          env:
            - {name: CLAIMWARD_URL, value: "https://127.0.0.1:4291"}
            - {name: CLAIMWARD_CA_FILE, value: /etc/claimward/api.crt}
          ports:
            - {name: claimward-api, containerPort: 4291}
            - {name: claimward-ops, containerPort: 4292}
          startupProbe:
            httpGet: {path: /readyz, port: 4292}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 900
          # There is no readiness probe: it would count for the whole pod, and take NATS away over a failing write.
          livenessProbe:
            httpGet: {path: /healthz, port: 4292}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            # A user of its own, since containers that share their processes can read the files of an equal one.
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # No subPath, under which a changed Secret would never arrive.
          volumeMounts:
            - {name: claimward-config, mountPath: /etc/claimward, readOnly: true}
            - {name: claimward-data, mountPath: /var/lib/claimward}
      containers:
        - name: nats
          image: nats:2.15.1-alpine
          args: [--config, /etc/nats-config/nats.conf]
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: nats, containerPort: 4222}
            - {name: cluster, containerPort: 6222}
            - {name: monitor, containerPort: 8222}
          # A server that announces its leaving is not waited for, so writes go on during a rolling update.
          lifecycle:
            preStop:
              exec:
                command: [nats-server, --signal, ldm=/var/run/nats/nats.pid]
          # Not the whole /healthz, which one tenant's broken stream would fail.
          startupProbe:
            httpGet: {path: "/healthz?js-server-only=true", port: monitor}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 450
          readinessProbe:
            httpGet: {path: "/healthz?js-server-only=true", port: monitor}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: "/healthz?js-enabled-only=true", port: monitor}
            periodSeconds: 30
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: nats-config, mountPath: /etc/nats-config, readOnly: true}
            - {name: nats-operator, mountPath: /etc/nats-operator, readOnly: true}
            - {name: nats-pid, mountPath: /var/run/nats}
            - {name: nats-data, mountPath: /var/lib/nats}
      volumes:
        - name: claimward-config
          projected:
            defaultMode: 288 # 0440
            sources:
              - configMap: {name: claimward}
              - secret: {name: claimward}
        - name: nats-operator
          configMap: {name: claimward}
        - name: nats-config
          configMap: {name: nats-config}
        - name: nats-pid
          emptyDir: {}
  # Apart, so that tenants' streams cannot fill the disk that a revocation needs.
  volumeClaimTemplates:
    - metadata: {name: claimward-data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 2Gi}}
    - metadata: {name: nats-data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 10Gi}}
