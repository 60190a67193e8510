#!/bin/bash
# Stands in for Slurm's srun: runs a command once for each task, on the job's nodes, with the caller's variables.
set -u
IFS=, read -ra hosts <<<"$SLURM_JOB_NODELIST"
tasks='' per_node='' node_count='' first_node=0 mpi=''

ignore() {
    echo "srun: gpucloud ignores the option $1" >&2
}

while [[ ${1-} == -* ]]; do
    option=$1 value=''
    shift
    case $option in
    --) break ;;
    --*=*) value=${option#*=} option=${option%%=*} ;;
    -[AcDeGiJmnNoprtwx]?*) value=${option:2} option=${option:0:2} ;;
    -[AcDeGiJmnNoprtwx] | --account | --chdir | --cpu[-_]bind | --cpus-per-task | --distribution | --error | --export | \
        --gpu-bind | --gpus | --gpus-per-node | --gpus-per-task | --gres | --job-name | --jobid | --mem | \
        --mem-per-cpu | --mpi | --nodelist | --nodes | --ntasks | --ntasks-per-node | --output | --partition | \
        --relative | --time | --wait)
        value=${1-}
        shift
        ;;
    esac
    case $option in
    -n | --ntasks) tasks=$value ;;
    -N | --nodes) node_count=${value%%-*} ;;
    --ntasks-per-node) per_node=$value ;;
    -r | --relative) first_node=$value ;;
    -w | --nodelist) IFS=, read -ra hosts <<<"$value" ;;
    --mpi) mpi=$value ;;
    -D | --chdir) cd "$value" || exit ;;
    # These only share out or bind what the job has anyway.
    -c | -G | -u | -J | -m | --cpu* | --gpu* | --gres | --mem* | --exclusive | --exact | --overlap | --unbuffered | \
        --job-name | --jobid | --distribution | --wait | --export) ;;
    *) ignore "$option" ;;
    esac
done
if [[ $# == 0 ]]; then
    echo "srun: no command is given" >&2
    exit 1
fi

hosts=("${hosts[@]:first_node:${node_count:-${#hosts[@]}}}")
if [[ -z $tasks && -z $per_node$node_count ]]; then
    tasks=$SLURM_NTASKS
elif [[ -z $tasks ]]; then
    tasks=$((${per_node:-$SLURM_NTASKS_PER_NODE} * ${#hosts[@]}))
fi
nodes=$((tasks < ${#hosts[@]} ? tasks : ${#hosts[@]}))

export SLURM_NTASKS=$tasks SLURM_NPROCS=$tasks SLURM_NNODES=$nodes SLURM_STEP_NUM_TASKS=$tasks SLURM_STEP_ID=0

count_tasks_on() {
    echo $((tasks / nodes + ($1 < tasks % nodes)))
}

uses_mpi() {
    if [[ -n $mpi ]]; then
        [[ $mpi != none ]]
        return
    fi
    local argument
    for argument in "$@"; do
        if [[ $argument == *.py ]] && grep -qs mpi4py -- "$argument"; then
            return
        fi
    done
    ldd "$(command -v "$1")" 2>/dev/null | grep -q libmpi
}

# The tasks of an MPI program find each other only through its launcher. Other programs do not get that launcher,
# because it kills its tasks soon after SIGTERM, when they may still be saving their work.
if ((tasks > 1)) && command -v ompi_info >/dev/null && uses_mpi "$@"; then
    slots=() exports=()
    for ((node = 0; node < nodes; node++)); do
        slots+=("${hosts[node]}:$(count_tasks_on "$node")")
    done
    for name in $(compgen -e); do
        exports+=(-x "$name")
    done
    # shellcheck disable=SC2016 # Each task expands these.
    as_task='SLURM_PROCID=$OMPI_COMM_WORLD_RANK SLURM_LOCALID=$OMPI_COMM_WORLD_LOCAL_RANK exec "$@"'
    exec mpirun --host "$(IFS=, && echo "${slots[*]}")" -n "$tasks" --map-by slot "${exports[@]}" bash -c "$as_task" task "$@"
fi

# Runs one task. The variables go to another node on stdin, because a command line is visible to every process.
run_task() {
    export SLURM_PROCID=$1 SLURM_NODEID=$2 SLURM_LOCALID=$3 SLURMD_NODENAME=${hosts[$2]}
    shift 3
    if [[ $SLURMD_NODENAME == "$HOSTNAME" ]]; then
        exec "$@"
    fi
    exec ssh -T "$SLURMD_NODENAME" bash < <(
        export -p
        export -pf
        printf 'mkdir -p %q && cd %q && exec' "$PWD" "$PWD"
        printf ' %q' "$@"
        echo ' </dev/null'
    )
}

task=0 pids=()
for ((node = 0; node < nodes; node++)); do
    on_node=$(count_tasks_on "$node")
    for ((local_id = 0; local_id < on_node; local_id++)); do
        run_task "$task" "$node" "$local_id" "$@" &
        pids+=($!)
        task=$((task + 1))
    done
done

# As in Slurm, the highest exit code is that of the whole step.
highest=0
for pid in "${pids[@]}"; do
    wait "$pid"
    code=$?
    highest=$((code > highest ? code : highest))
done
exit $highest
