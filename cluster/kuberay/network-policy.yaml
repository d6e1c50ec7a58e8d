# Ray runs any code that it is sent. Only its own pods and the operator may reach it; users port-forward.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mammo-ray
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: mammo-ray}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: mammo-ray}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kuberay-system}
      ports: [{protocol: TCP, port: 8265}]
