apiVersion: v2
name: lazaret
description: Replicas of a Lazaret hub, and the workers that run its sandboxes.
type: application
version: 0.1.0
appVersion: 0.1.0
# The first with user namespaces and procMount on by default.
kubeVersion: ">=1.33.0-0"
