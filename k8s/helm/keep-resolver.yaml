# For the first of the two upgrades of a running release, after values.yaml: the pods get their sidecars, and the
# servers keep their resolver. The chart's reloader would hand a new one to pods that have no sidecar yet.
config:
  patch: []
