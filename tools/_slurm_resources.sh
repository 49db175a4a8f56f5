# Sets `resources` from PARTITION and JOB_NAME in $1 and $2, and from GPUS, GPUS_PER_NODE (0 for
# CPU ranks) and CPUS_PER_TASK.
ranks=${GPUS:-8}
per_node=${GPUS_PER_NODE:-$((ranks < 8 ? ranks : 8))}
resources=(--partition="$1" --job-name="$2" --ntasks="$ranks" --cpus-per-task="${CPUS_PER_TASK:-5}")
((per_node == 0)) || resources+=(--gres="gpu:$per_node" --ntasks-per-node="$per_node")
