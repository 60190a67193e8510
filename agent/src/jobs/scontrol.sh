#!/bin/bash
# Stands in for the one use of Slurm's scontrol that batch scripts commonly make: listing the job's nodes.
if [[ ${1-} != show || ${2-} != hostname* ]]; then
    echo "scontrol: this job runs in gpucloud, which has only \`scontrol show hostnames\`" >&2
    exit 1
fi
tr , '\n' <<<"${3:-$SLURM_JOB_NODELIST}"
