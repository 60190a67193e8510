#!/bin/bash
set -euo pipefail
usermod --append --groups docker cloud
systemctl enable docker.socket
# Only `gcloudctl vm jupyter` starts a server.
systemctl --global disable jupyter-notebook.service
