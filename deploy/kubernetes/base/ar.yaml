apiVersion: apps/v1
kind: Deployment
metadata: {name: baton-ar}
spec:
  selector: {matchLabels: {app.kubernetes.io/component: ar}}
  template:
    metadata: {labels: {app.kubernetes.io/component: ar}}
    spec:
      serviceAccountName: baton-ar
      containers:
        - name: baton
          args: [worker, prompt] # the model's AR stage or its encoder
          ports: [{name: grpc, containerPort: 50052}]
          resources: {requests: {cpu: "1", memory: 5Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: baton-ar}
spec:
  clusterIP: None # headless, so that the gateway sees each pod
  selector: {app.kubernetes.io/component: ar}
  ports: [{name: grpc, appProtocol: grpc, port: 50052}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: baton-ar}
automountServiceAccountToken: false
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: baton-ar}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app.kubernetes.io/component: ar}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: baton-ar}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: baton-ar}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Pods
      pods:
        metric: {name: baton_queue_depth}
        target: {type: AverageValue, averageValue: "4"}
