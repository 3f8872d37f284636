apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata: {name: baton}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: baton}}
  mtls: {mode: STRICT}
---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: baton-ar}
spec:
  selector: {matchLabels: {app.kubernetes.io/component: ar}}
  rules:
    - from:
        - source: {principals: [cluster.local/ns/baton/sa/baton-gateway, cluster.local/ns/baton/sa/baton-dit]}
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata: {name: baton-ar}
spec:
  host: baton-ar
  trafficPolicy:
    loadBalancer: {simple: LEAST_REQUEST}
---
apiVersion: networking.istio.io/v1
kind: VirtualService
metadata: {name: baton-ar}
spec:
  hosts: [baton-ar]
  http:
    - route: [{destination: {host: baton-ar}}]
      retries: {attempts: 0} # the gateway retries, and counts
---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: baton-dit}
spec:
  selector: {matchLabels: {app.kubernetes.io/component: dit}}
  rules:
    - from:
        - source: {principals: [cluster.local/ns/baton/sa/baton-gateway]}
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata: {name: baton-dit}
spec:
  host: baton-dit
  trafficPolicy:
    loadBalancer: {simple: LEAST_REQUEST}
---
apiVersion: networking.istio.io/v1
kind: VirtualService
metadata: {name: baton-dit}
spec:
  hosts: [baton-dit]
  http:
    - route: [{destination: {host: baton-dit}}]
      retries: {attempts: 0} # the gateway retries, and counts
---
apiVersion: networking.istio.io/v1
kind: VirtualService
metadata: {name: baton-gateway}
spec:
  hosts: [baton-gateway]
  http: # a route names its port, since the Service has two
    - match: [{port: 50051}]
      route: [{destination: {host: baton-gateway, port: {number: 50051}}}]
      retries: {attempts: 0} # the gateway has already retried a request that it fails
    - match: [{port: 8000}]
      route: [{destination: {host: baton-gateway, port: {number: 8000}}}]
      retries: {attempts: 0}
