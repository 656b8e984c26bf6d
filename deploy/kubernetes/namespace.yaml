# What a client needs to run glideins, all within their namespace.
apiVersion: v1
kind: Namespace
metadata:
  name: glideway
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: glideway, namespace: glideway}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: glideway, namespace: glideway}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, create, patch, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [resourcequotas, limitranges], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: glideway, namespace: glideway}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: glideway}
subjects:
  - {kind: ServiceAccount, name: glideway, namespace: glideway}
