#!/bin/bash
set -euo pipefail

# Debian builds PyTorch without libuv, but leaves torchrun asking for it, and no setting changes that.
rendezvous=/usr/lib/python3/dist-packages/torch/distributed/elastic/rendezvous/static_tcp_rendezvous.py
sed -i 's/multi_tenant=True,/& use_libuv=False,/' "$rendezvous"
grep -q use_libuv "$rendezvous"
