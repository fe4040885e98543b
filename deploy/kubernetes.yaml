# Two replicas on Ascend NPUs. Build the image from Dockerfile.ascend, push it
# under your own name, and create the key:
#   kubectl create secret generic belay --from-literal=api-key=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: belay
spec:
  replicas: 2
  selector:
    matchLabels: {app: belay}
  template:
    metadata:
      labels: {app: belay}
    spec:
      # SIGTERM drains the open requests, for up to --shutdown-timeout.
      terminationGracePeriodSeconds: 120
      containers:
        - name: belay
          image: belay-ascend
          args: [serve, HuggingFaceTB/SmolLM2-135M-Instruct, --device, ascend, --host, 0.0.0.0, --shutdown-timeout, 110s]
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: belay, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            # With --tensor-parallel-size N, ask for N.
            limits: {huawei.com/Ascend910: 1}
          # Ten minutes to download and load the model.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          # /health stays good while Belay restarts its own plugin.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 3
          volumeMounts:
            - {name: models, mountPath: /cache}
            - {name: driver, mountPath: /usr/local/Ascend/driver, readOnly: true}
      volumes:
        - name: models
          emptyDir: {}
        - name: driver
          hostPath: {path: /usr/local/Ascend/driver, type: Directory}
---
apiVersion: v1
kind: Service
metadata:
  name: belay
spec:
  selector: {app: belay}
  ports:
    - {name: http, port: 8000, targetPort: http}
