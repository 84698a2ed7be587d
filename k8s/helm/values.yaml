# Values for the official NATS chart, in a release named nats: three servers, each with a replica of claimward.
# It needs what `claimward init DIR --kubernetes --replicas 3` writes. The sidecar is that of ../single/statefulset.yaml.
claimward:
  image: example.invalid/claimward

config:
  cluster:
    enabled: true
    replicas: 3
  jetstream:
    enabled: true
    merge:
      sync_interval: always
  # For its volume claim, which holds claimward's store: a StatefulSet cannot be given another claim later.
  resolver:
    enabled: true
  patch:
    - {op: add, path: /operator$include, value: ../nats-operator/operator.conf}
    - {op: add, path: /resolver, value: "URL(http://127.0.0.1:4290/jwt/v1/accounts/)"}
    # A URL resolver allows no preload. It is added first, since only what is there can be removed.
    - {op: add, path: /resolver_preload, value: {}}
    - {op: remove, path: /resolver_preload}

container:
  merge:
    # The chart asks the whole /healthz, which one tenant's broken stream would fail.
    startupProbe:
      httpGet: {path: "/healthz?js-server-only=true"}
    securityContext: &confined
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
  patch:
    - op: add
      path: /volumeMounts/-
      value: {name: nats-operator, mountPath: /etc/nats-operator, readOnly: true}

reloader:
  merge:
    securityContext: *confined

promExporter:
  merge:
    securityContext: *confined

# It runs as root, and has no credentials for this operator.
natsBox:
  enabled: false

podTemplate:
  # A server takes a new operator or resolver by a restart.
  configChecksumAnnotation: true
  merge:
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65533
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
  patch:
    - op: add
      path: /spec/initContainers
      value:
        - name: claimward
          image: {$tplYaml: '{{ .Values.claimward.image | quote }}'}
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
          livenessProbe:
            httpGet: {path: /healthz, port: 4292}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: claimward-config, mountPath: /etc/claimward, readOnly: true}
            - {name: nats-resolver, mountPath: /var/lib/claimward}
    - op: add
      path: /spec/volumes/-
      value:
        name: claimward-config
        projected:
          defaultMode: 288 # 0440
          sources:
            - configMap: {name: claimward}
            - secret: {name: claimward}
    - op: add
      path: /spec/volumes/-
      value:
        name: nats-operator
        configMap: {name: claimward}
