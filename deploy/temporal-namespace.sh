#!/bin/sh
# Creates the namespace, and waits until it can be used. Safe to run again.
set -eu

namespace="${TEMPORAL_NAMESPACE:-default}"
for _ in $(seq 60); do
    # The server caches namespaces, so a new one is refused for some seconds.
    temporal workflow count --namespace "$namespace" >/dev/null 2>&1 && exit 0
    temporal operator namespace create --namespace "$namespace" --retention 168h || true
    sleep 2
done
echo "The namespace $namespace could not be created. See the log of the temporal service." >&2
exit 1
