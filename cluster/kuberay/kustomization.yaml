# Set the image and the bucket here, then: kubectl apply -k cluster/kuberay
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [network-policy.yaml, raycluster.yaml]

images:
  - {name: mammo-ray, newName: registry.example.org/mammo-ray, newTag: latest}

configMapGenerator:
  - name: mammo-ray
    options: {disableNameSuffixHash: true}
    literals:
      - AWS_DEFAULT_REGION=us-east-1
      # For a store other than AWS:
      # - AWS_ENDPOINT_URL=https://s3.example.org
      # The arguments of a bare `ray job submit jobs/mstl.py`. {job} becomes mstl or cbam.
      - >-
        MAMMO_RAY_JOB_ARGS=--data mammograms=s3://my-bucket/datasets/mammograms
        --data cells=s3://my-bucket/datasets/cells --out s3://my-bucket/runs/{job}
