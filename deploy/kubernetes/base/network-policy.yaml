# Only the gateway calls a DiT worker, and only those two call an AR worker.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: baton-metrics}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/name: baton}}
  ingress:
    - from: [{namespaceSelector: {}}]
      ports: [{port: 9464}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: baton-gateway}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/component: gateway}}
  ingress:
    - ports: [{port: 50051}, {port: 8000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: baton-ar}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/component: ar}}
  ingress:
    - from:
        - podSelector: {matchLabels: {app.kubernetes.io/component: gateway}}
        - podSelector: {matchLabels: {app.kubernetes.io/component: dit}}
      ports: [{port: 50052}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: baton-dit}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/component: dit}}
  ingress:
    - from:
        - podSelector: {matchLabels: {app.kubernetes.io/component: gateway}}
      ports: [{port: 50053}]
