# HunyuanImage-3 on two nodes with eight GPUs of 80 GB each. docs/sizing.md tells when to prefer 2 and 2.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: baton
resources: [../one-machine]
replicas:
  - {name: baton-ar, count: 1}
  - {name: baton-dit, count: 3}
