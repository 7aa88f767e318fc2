# All that the operator may do, in the namespace to which this file is applied.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: task-operator
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: task-operator
rules:
  # ResourceStore
  - { apiGroups: [holdoff.example.com], resources: [tasks], verbs: [get] }
  - { apiGroups: [holdoff.example.com], resources: [tasks/status], verbs: [patch] }
  # PodLauncher
  - { apiGroups: [""], resources: [pods], verbs: [create, get, list, patch, delete] }
  # The operator's watches, and its question whether a run has ended
  - { apiGroups: [""], resources: [pods], verbs: [watch] }
  - { apiGroups: [holdoff.example.com], resources: [tasks], verbs: [list, watch] }
  - { apiGroups: [holdoff.example.com], resources: [runs], verbs: [get, list, watch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: task-operator
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: task-operator }
subjects:
  - { kind: ServiceAccount, name: task-operator }
