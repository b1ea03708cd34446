# Set the image and the settings, make the secret that docs/cluster.md describes, label the hosts, and then:
#   kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: aenv
resources:
  - namespace.yaml
  - daemonset.yaml
  - service.yaml
images:
  - name: aenv
    newName: registry.example.com/aenv
    newTag: latest
configMapGenerator:
  - name: aenv
    literals:
      # An etcd of its own, never the one that Kubernetes runs on.
      - AENV_ETCD=http://etcd.aenv.svc:2379
      - AENV_STORE=s3://sandboxes/cluster
      - AENV_CHECKPOINT_SECONDS=300
