# Scales the workers from zero to ten pods. It needs KEDA in the cluster.
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: conveyor-scaler
spec:
  secretTargetRef:
    # KEDA connects from its own namespace, so give the database's full host name in this URL.
    - {parameter: connection, name: conveyor-scaler, key: url}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: emails-worker
spec:
  scaleTargetRef:
    name: emails-worker
  minReplicaCount: 0
  maxReplicaCount: 10
  pollingInterval: 10 # With no pod, a job waits up to this long, and then for a pod to start.
  cooldownPeriod: 300
  triggers:
    - type: postgresql
      authenticationRef:
        name: conveyor-scaler
      metadata:
        # It stops counting at 100, the slots of maxReplicaCount pods.
        query: select conveyor.demand('emails', 100)
        targetQueryValue: "10" # the slots of one pod: its concurrency times --processes
