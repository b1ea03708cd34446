apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: aenv
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: aenv
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: aenv
    spec:
      nodeSelector:
        aenv/node: "true"
      automountServiceAccountToken: false
      # Services' variables, such as AENV_PORT, would pass for settings.
      enableServiceLinks: false
      # The VMMs end with the container, so the drain must be over by then.
      terminationGracePeriodSeconds: 1800
      containers:
        - name: node
          image: aenv
          args: [--listen, "0.0.0.0:8000", --advertise, "http://$(POD_IP):8000"]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          envFrom:
            - configMapRef:
                name: aenv
            - secretRef:
                name: aenv
          ports:
            # The nodes also send each other requests and blocks on it.
            - name: api
              containerPort: 8000
          securityContext:
            # For /dev/kvm, FUSE mounts, and each VMM's namespaces and cgroup.
            privileged: true
          # No memory limit: the node weighs the host's free memory, and a limit would kill it with its guests.
          resources:
            requests:
              cpu: "1"
              memory: 1Gi
          startupProbe:
            httpGet:
              path: /health
              port: api
            periodSeconds: 5
            failureThreshold: 120
          # Never /ready, which fails while etcd is away: a restart would end every sandbox.
          livenessProbe:
            httpGet:
              path: /health
              port: api
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /ready
              port: api
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            preStop:
              exec:
                command: [aenv, node, drain, --until-restart]
          volumeMounts:
            - name: state
              mountPath: /var/lib/aenv
      volumes:
        - name: state
          hostPath:
            path: /var/lib/aenv
            type: DirectoryOrCreate
