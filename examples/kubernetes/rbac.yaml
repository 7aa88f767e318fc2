# All that the operator may do, for one that serves only the namespace to which this file is applied.
# deployment.yaml has the same for a whole cluster.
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
  # Noticing `holdoff pause`
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [holdoff-pause.tasks.holdoff.example.com]
    verbs: [get, list, watch]
  # PodLauncher
  - { apiGroups: [""], resources: [pods], verbs: [create, get, list, patch, delete] }
  # ResourceStore(events=True)
  - { apiGroups: [""], resources: [events], verbs: [create] }
  # Operator: its lease, its watches, and the runs that it follows
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, get, update] }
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
