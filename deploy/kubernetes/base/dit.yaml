apiVersion: apps/v1
kind: Deployment
metadata: {name: baton-dit}
spec:
  selector: {matchLabels: {app.kubernetes.io/component: dit}}
  template:
    metadata: {labels: {app.kubernetes.io/component: dit}}
    spec:
      serviceAccountName: baton-dit
      containers:
        - name: baton
          args: [worker, image]
          ports: [{name: grpc, containerPort: 50053}]
          resources: {requests: {cpu: "1", memory: 2Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: baton-dit}
spec:
  clusterIP: None # headless, so that the gateway sees each pod
  selector: {app.kubernetes.io/component: dit}
  ports: [{name: grpc, appProtocol: grpc, port: 50053}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: baton-dit}
automountServiceAccountToken: false
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: baton-dit}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app.kubernetes.io/component: dit}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: baton-dit}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: baton-dit}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Pods
      pods:
        metric: {name: baton_queue_depth}
        target: {type: AverageValue, averageValue: "8"}
