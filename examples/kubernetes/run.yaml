apiVersion: holdoff.example.com/v1
kind: Run
metadata:
  name: nightly
---
apiVersion: holdoff.example.com/v1
kind: Task
metadata:
  name: train
spec:
  run: nightly
  retries: 2
  template:
    spec:
      containers:
        - { name: main, image: busybox, command: [sh, -c, "sleep 5; exit 3"] }
