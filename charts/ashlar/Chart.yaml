apiVersion: v2
name: ashlar
description: One operator for databases and message brokers
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
