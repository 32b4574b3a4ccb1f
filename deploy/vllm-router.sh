#!/bin/sh
# vllm-router.sh REPLICA_URL... [FLAG...]   vllm-router (pip install vllm-router) in front of Lockstep replicas.
# Flags are the router's own, and override those below.
exec vllm-router \
  --host 127.0.0.1 --port 8000 --prometheus-host 127.0.0.1 --prometheus-port 29000 \
  --policy cache_aware --cache-threshold 0.3 --balance-abs-threshold 16 \
  --worker-startup-check-interval 1 --worker-startup-timeout-secs 1800 \
  --health-check-interval-secs 2 --health-failure-threshold 2 --cb-failure-threshold 2 \
  --request-timeout-secs 3600 --max-payload-size 134217728 \
  --worker-urls "$@"
