# For a model from the hub: all the pods share one volume of downloads, so a new pod fetches nothing again.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: baton
resources: [../base, claim.yaml]
patches:
  - {path: pod.yaml, target: {kind: Deployment}}
