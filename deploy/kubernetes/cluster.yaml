# What a client needs to report all jobs and the cluster's capacity.
# Listing pods shows their whole specs, with any variables written there.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: glideway}
rules:
  - {apiGroups: [""], resources: [pods, nodes], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: glideway}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: glideway}
subjects:
  - {kind: ServiceAccount, name: glideway, namespace: glideway}
