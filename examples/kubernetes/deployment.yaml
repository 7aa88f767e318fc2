# The operator for a whole cluster. It and its rights are outside the tasks' namespaces, so it outlives any of them,
# and can free their pods while they are deleted.
apiVersion: v1
kind: Namespace
metadata:
  name: holdoff-system
  labels: { pod-security.kubernetes.io/enforce: restricted, pod-security.kubernetes.io/warn: restricted }
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: task-operator, namespace: holdoff-system }
---
# rbac.yaml says what needs each rule. At start, the operator checks that it has all that these two roles grant.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: task-operator }
rules:
  - { apiGroups: [holdoff.example.com], resources: [tasks, runs], verbs: [get, list, watch] }
  - { apiGroups: [holdoff.example.com], resources: [tasks/status], verbs: [patch] }
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [holdoff-pause.tasks.holdoff.example.com]
    verbs: [get, list, watch]
  - { apiGroups: [""], resources: [pods], verbs: [create, get, list, watch, patch, delete] }
  - { apiGroups: [""], resources: [events], verbs: [create] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: task-operator }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: task-operator }
subjects:
  - { kind: ServiceAccount, name: task-operator, namespace: holdoff-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: task-operator, namespace: holdoff-system }
rules:
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, get, update] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: task-operator, namespace: holdoff-system }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: task-operator }
subjects:
  - { kind: ServiceAccount, name: task-operator, namespace: holdoff-system }
---
# The replicas follow an edit without a restart. They log a bad one, and keep the last good policy.
apiVersion: v1
kind: ConfigMap
metadata: { name: task-operator, namespace: holdoff-system }
data:
  retry.toml: |
    [policy.task]
    extends = "flyte-backend"
    # How long a pod may be pending, as when no node has room for it.
    progress_timeout = "1h"
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: task-operator, namespace: holdoff-system }
spec:
  replicas: 2
  selector:
    matchLabels: { app: task-operator }
  template:
    metadata:
      labels: { app: task-operator }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      serviceAccountName: task-operator
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: task-operator }
      volumes:
        - { name: policy, configMap: { name: task-operator } }
      containers:
        - name: operator
          image: task-operator:local # build it from the Dockerfile here, and name your own
          command: [kopf, run, --standalone, --all-namespaces, "--liveness=http://0.0.0.0:8080/healthz", task_operator.py]
          env:
            - { name: LEASE_NAMESPACE, value: holdoff-system }
            - { name: HOLDOFF_CONFIG, value: /etc/task-operator/retry.toml }
            - { name: METRICS_ADDRESS, value: "0.0.0.0:9464" }
          volumeMounts:
            - { name: policy, mountPath: /etc/task-operator, readOnly: true } # with a subPath, it would never be updated
          ports:
            - { name: health, containerPort: 8080 }
            - { name: metrics, containerPort: 9464 }
          # A replica that stands by is ready too, or a rollout would never finish.
          startupProbe: { httpGet: &health { path: /healthz, port: health }, periodSeconds: 2, failureThreshold: 90 }
          readinessProbe: { httpGet: *health, timeoutSeconds: 5 }
          livenessProbe: { httpGet: *health, timeoutSeconds: 5, failureThreshold: 6 }
          terminationMessagePolicy: FallbackToLogsOnError # so `kubectl describe pod` says why it did not start
          resources:
            requests: { cpu: 100m, memory: 256Mi }
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
