# The workers of one queue. There is no `replicas`, so that applying this does not undo the autoscaler.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: emails-worker
spec:
  selector:
    matchLabels: {app: emails-worker}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%} # An old pod stops once a new one is ready.
  template:
    metadata:
      labels: {app: emails-worker}
    spec:
      terminationGracePeriodSeconds: 30 # Keep it 10 s longer than --shutdown-timeout.
      shareProcessNamespace: true # The pod's own first process then reaps what handlers leave behind.
      automountServiceAccountToken: false
      containers:
        - name: worker
          image: conveyor-pg:local # your application's image
          command: [conveyor-pg, worker, "examples.emails:worker"]
          args: [--shutdown-timeout, 20s, --host, 0.0.0.0, --port, "9464"]
          env:
            - name: CONVEYOR_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: conveyor-worker, key: url}
          ports:
            - {name: http, containerPort: 9464}
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe: # It passes while the database is away, since a restart would not help.
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: tmp, mountPath: /tmp} # Several processes share their metrics in files.
      volumes:
        - {name: tmp, emptyDir: {}}
