# Three nodes with mutual TLS. docs/operations.md shows how to make the
# flotilla-tls secret and the image.
apiVersion: v1
kind: Service
metadata:
  name: flotilla-peers
spec:
  clusterIP: None
  # Nodes must find each other before any of them is ready.
  publishNotReadyAddresses: true
  selector: {app: flotilla}
  ports:
    - {name: peer, port: 2380}
    - {name: metrics, port: 2381}
---
apiVersion: v1
kind: Service
metadata:
  name: flotilla
spec:
  selector: {app: flotilla}
  ports:
    - {name: client, port: 2379}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: flotilla
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: flotilla}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: flotilla
data:
  flotilla.yaml: |
    client:
      listen: 0.0.0.0:2379
      tls: {cert: /tls/node.crt, key: /tls/node.key, ca: /tls/ca.crt}
    peer:
      listen: 0.0.0.0:2380
      tls: {cert: /tls/node.crt, key: /tls/node.key, ca: /tls/ca.crt}
    cluster:
      # Further pods join through these three, so scaling up needs no change.
      seeds:
        - flotilla-0.flotilla-peers:2380
        - flotilla-1.flotilla-peers:2380
        - flotilla-2.flotilla-peers:2380
    metrics:
      listen: 0.0.0.0:2381
    log:
      format: json
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: flotilla
spec:
  serviceName: flotilla-peers
  replicas: 3
  # A new cluster forms only once all its seeds run.
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels: {app: flotilla}
  template:
    metadata:
      labels: {app: flotilla}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: flotilla}
      containers:
        - name: flotilla
          image: flotilla:dev
          args: [serve, --config, /etc/flotilla/flotilla.yaml]
          env:
            - name: FLOTILLA_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - {name: FLOTILLA_PEER_ADVERTISE, value: "$(FLOTILLA_NAME).flotilla-peers:2380"}
            # Clients that follow the member list are sent to the service.
            - {name: FLOTILLA_CLIENT_ADVERTISE, value: "flotilla.$(POD_NAMESPACE).svc:2379"}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # The first start after an upgrade or a restore reads the whole store, to build its index.
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            failureThreshold: 900
          # A pod that waits for its cluster is live. One with a hung disk is not.
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          # A pod is ready once its replicas vote, so a rolling update keeps the quorum.
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /var/lib/flotilla}
            - {name: config, mountPath: /etc/flotilla, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: config
          configMap: {name: flotilla}
        - name: tls
          secret: {secretName: flotilla-tls, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
