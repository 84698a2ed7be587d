# The configuration and nats-0's store, for what needs claimward stopped. docs/how-to/kubernetes.md has the commands.
apiVersion: v1
kind: Pod
metadata:
  name: maintenance
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 1
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: claimward
      image: example.invalid/claimward
      command: [sleep, infinity]
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: claimward-config, mountPath: /etc/claimward, readOnly: true}
        - {name: claimward-data, mountPath: /var/lib/claimward}
  volumes:
    - name: claimward-config
      projected:
        defaultMode: 288 # 0440
        sources:
          - configMap: {name: claimward}
          - secret: {name: claimward}
    - name: claimward-data
      persistentVolumeClaim: {claimName: claimward-data-nats-0}
