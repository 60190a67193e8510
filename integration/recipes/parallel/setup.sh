#!/bin/bash
set -euo pipefail

# Debian builds PyTorch without libuv, but leaves two calls asking for it, and no setting changes those.
cd /usr/lib/python3/dist-packages/torch/distributed
sed -i 's/multi_tenant=True,/& use_libuv=False,/' elastic/rendezvous/static_tcp_rendezvous.py
sed -i 's/is_master=False,/& use_libuv=False,/' rendezvous.py
grep -q use_libuv=False elastic/rendezvous/static_tcp_rendezvous.py
grep -q use_libuv=False rendezvous.py
