# Run this before each rollout, and wait for it to complete. See docs/operations/deploying.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: conveyor-migrate
spec:
  backoffLimit: 3 # A migration that was cut short goes on where it stopped.
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: migrate
          image: conveyor-pg:local # your application's image
          command: [conveyor-pg, migrate]
          env:
            - name: CONVEYOR_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: conveyor-owner, key: url}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
