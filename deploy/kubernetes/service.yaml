# Any node serves any request, so this needs no affinity.
apiVersion: v1
kind: Service
metadata:
  name: aenv
spec:
  selector:
    app.kubernetes.io/name: aenv
  ports:
    - name: api
      port: 8000
      targetPort: api
