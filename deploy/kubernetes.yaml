# Needs your own build of the image, and two secrets:
#   kubectl create secret tls graphwright-tls --cert server.pem --key server.key
#   kubectl create secret generic graphwright-tokens --from-file tokens
apiVersion: apps/v1
kind: Deployment
metadata:
  name: graphwright
spec:
  selector:
    matchLabels: { app: graphwright }
  template:
    metadata:
      labels: { app: graphwright }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9090" }
    spec:
      automountServiceAccountToken: false
      # A service named graphwright would set GRAPHWRIGHT_ variables of its own.
      enableServiceLinks: false
      # The pod's first process then reaps what a stopped worker leaves.
      shareProcessNamespace: true
      terminationGracePeriodSeconds: 630
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: graphwright
          image: graphwright:0.2.0
          env:
            - { name: GRAPHWRIGHT_TLS_CERT, value: /secrets/tls/tls.crt }
            - { name: GRAPHWRIGHT_TLS_KEY, value: /secrets/tls/tls.key }
            - { name: GRAPHWRIGHT_TOKEN_FILE, value: /secrets/tokens/tokens }
            - { name: GRAPHWRIGHT_HEALTH_LISTEN, value: "0.0.0.0:50052" }
            - { name: GRAPHWRIGHT_METRICS_LISTEN, value: "0.0.0.0:9090" }
            - { name: GRAPHWRIGHT_MAX_SECONDS, value: "600" }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: metrics, containerPort: 9090 }
          startupProbe: { grpc: { port: 50052 }, periodSeconds: 3, failureThreshold: 60 }
          readinessProbe: { grpc: { port: 50052 }, periodSeconds: 5, timeoutSeconds: 3 }
          livenessProbe: { grpc: { port: 50052 }, periodSeconds: 20, timeoutSeconds: 10 }
          # The server takes its workers and its budgets of memory from the limits. A pod that is
          # above its request may be evicted, so the two are the same.
          resources:
            requests: { cpu: "2", memory: 16Gi }
            limits: { cpu: "2", memory: 16Gi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: tls, mountPath: /secrets/tls, readOnly: true }
            - { name: tokens, mountPath: /secrets/tokens, readOnly: true }
      volumes:
        - { name: tmp, emptyDir: { sizeLimit: 8Gi } }
        - { name: tls, secret: { secretName: graphwright-tls } }
        - { name: tokens, secret: { secretName: graphwright-tokens } }
---
apiVersion: v1
kind: Service
metadata:
  name: graphwright
spec:
  # Headless, so that a client sees every replica and takes turns among them.
  clusterIP: None
  selector: { app: graphwright }
  ports:
    - { name: grpc, port: 50051 }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: graphwright
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: graphwright }
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Resource
      resource: { name: cpu, target: { type: Utilization, averageUtilization: 60 } }
