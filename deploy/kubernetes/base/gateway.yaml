apiVersion: apps/v1
kind: Deployment
metadata: {name: baton-gateway}
spec:
  selector: {matchLabels: {app.kubernetes.io/component: gateway}}
  template:
    metadata: {labels: {app.kubernetes.io/component: gateway}}
    spec:
      serviceAccountName: baton-gateway
      containers:
        - name: baton
          args: [gateway]
          ports: [{name: grpc, containerPort: 50051}, {name: http, containerPort: 8000}]
          resources: {requests: {cpu: "1", memory: 1Gi}}
          env:
            - {name: BATON_API_KEY, valueFrom: {secretKeyRef: {name: baton, key: api-key}}}
            # Jobs need a database and a bucket that all the gateways share. With no such keys, there are no jobs.
            - {name: BATON_JOBS, valueFrom: {secretKeyRef: {name: baton, key: jobs, optional: true}}}
            - {name: BATON_OUTPUTS, valueFrom: {secretKeyRef: {name: baton, key: outputs, optional: true}}}
            - {name: BATON_WORKERS, value: "prompt=dns:///baton-ar:50052 image=dns:///baton-dit:50053"}
            - {name: BATON_MAX_CONNECTION_AGE, value: "300"} # so that clients spread over new gateways
          lifecycle: {preStop: {sleep: {seconds: 5}}} # until the Service has stopped sending calls
---
apiVersion: v1
kind: Service
metadata: {name: baton-gateway}
spec:
  selector: {app.kubernetes.io/component: gateway}
  ports: [{name: grpc, appProtocol: grpc, port: 50051}, {name: http, appProtocol: http, port: 8000}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: baton-gateway}
automountServiceAccountToken: false
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: baton-gateway}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app.kubernetes.io/component: gateway}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: baton-gateway}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: baton-gateway}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Pods
      pods:
        metric: {name: baton_requests_in_flight}
        target: {type: AverageValue, averageValue: "200"}
