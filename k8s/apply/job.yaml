apiVersion: batch/v1
kind: Job
metadata:
  name: claimward-apply
  annotations:
    # Argo CD runs it after each sync, and Flux replaces it when the ConfigMap's name changes.
    argocd.argoproj.io/hook: PostSync
    argocd.argoproj.io/hook-delete-policy: BeforeHookCreation
    kustomize.toolkit.fluxcd.io/force: enabled
spec:
  # A run that stops, as after a 503, is finished by the next.
  backoffLimit: 4
  template:
    metadata:
      labels:
        claimward-client: "true"
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: apply
          image: example.invalid/claimward
          command: [claimward]
          args: [apply, --file, /etc/claimward-access, --owner, git, --prune]
          env:
            - {name: CLAIMWARD_URL, value: "https://claimward:4291"}
            - {name: CLAIMWARD_CA_FILE, value: /etc/claimward/api.crt}
            - {name: CLAIMWARD_API_TOKEN_FILE, value: /etc/claimward/admin.token}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: access, mountPath: /etc/claimward-access, readOnly: true}
            - {name: client, mountPath: /etc/claimward, readOnly: true}
      volumes:
        - name: access
          configMap: {name: claimward-access}
        - name: client
          projected:
            defaultMode: 288 # 0440
            sources:
              - configMap: {name: claimward, items: [{key: api.crt, path: api.crt}]}
              - secret: {name: claimward, items: [{key: admin.token, path: admin.token}]}
