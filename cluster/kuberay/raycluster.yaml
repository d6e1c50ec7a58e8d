# A standing cluster for `ray job submit`: a head, and workers that scale from zero.
# kustomization.yaml names the image and the bucket. See docs/cluster.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: mammo-ray
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}

  # Holds the driver, each trial's controller and the prepared inputs: keep it off pre-emptible machines.
  headGroupSpec:
    serviceType: ClusterIP
    enableIngress: false
    rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
    template:
      metadata: &labelled
        labels: {app.kubernetes.io/part-of: mammo-ray}
      spec:
        restartPolicy: Never
        containers:
          - <<: &ray
              name: ray
              image: mammo-ray
              envFrom:
                - configMapRef: {name: mammo-ray}
                - secretRef: {name: mammo-ray-keys, optional: true}
              securityContext:
                runAsNonRoot: true
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
                seccompProfile: {type: RuntimeDefault}
            resources:
              limits: {cpu: "4", memory: 24Gi}

  workerGroupSpecs:
    # It offers Ray no CPU, so that work which needs no GPU never starts one.
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {num-cpus: "0"}
      template:
        metadata: *labelled
        spec:
          restartPolicy: Never
          # Add your spot pool's nodeSelector and toleration here.
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - <<: *ray
              resources:
                limits: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}

    # For ingests, and for studies with resources.device=cpu.
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        metadata: *labelled
        spec:
          restartPolicy: Never
          containers:
            - <<: *ray
              resources:
                limits: {cpu: "4", memory: 12Gi}
