# Under the restricted pod standard, install Istio with its CNI node agent. Without it, Istio adds an init container
# that needs NET_ADMIN and NET_RAW, and the pods are refused.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: baton
resources: [../base, mesh.yaml]
patches:
  - target: {kind: Service, name: "baton-(ar|dit)"} # the sidecars balance behind one address
    patch: "- {op: remove, path: /spec/clusterIP}"
  - target: {kind: NetworkPolicy, name: baton-metrics} # a sidecar serves its pod's metrics with its own
    patch: "- {op: add, path: /spec/ingress/0/ports/-, value: {port: 15020}}"
  - target: {kind: Deployment}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          metadata:
            labels: {sidecar.istio.io/inject: "true"}
            annotations:
              proxy.istio.io/config: "terminationDrainDuration: 125s" # the sidecar outlasts Baton's draining
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: baton-gateway, namespace: baton}
      spec:
        template:
          spec:
            containers:
              - name: baton
                env:
                  - {name: BATON_MESH, value: "true"}
                  - {name: BATON_WORKERS, value: "prompt=baton-ar:50052 image=baton-dit:50053"}
