# One study on the cluster of raycluster.yaml. Delete and apply it again to continue a run.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: mammo-ray-mstl
spec:
  entrypoint: jobs/mstl.py
  clusterSelector: {ray.io/cluster: mammo-ray}
  # The operator submits the job itself, so the network policy need admit no other pod.
  submissionMode: HTTPMode
