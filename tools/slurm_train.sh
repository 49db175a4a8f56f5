#!/usr/bin/env bash
# With REQUEUE=1 this submits a batch job that saves five minutes before its time limit, goes back
# into the queue, and resumes. SBATCH_ARGS gives the limit and the like, as in "--time=4:00:00".
[[ $# -ge 4 ]] || { echo "usage: $0 PARTITION JOB_NAME CONFIG WORK_DIR [OPTION...]" >&2; exit 2; }
launch=(bash "$(cd "$(dirname "$0")" && pwd)/_srun.sh" "$1" "$2" train "$3" --work-dir "$4" "${@:5}")
[[ ${REQUEUE:-0} == 1 ]] || exec "${launch[@]}"

source "$(dirname "$0")/_slurm_resources.sh"
read -ra options <<<"${SBATCH_ARGS:-}"
# The ranks write the mark once they have saved. srun's status cannot tell: it kills the other ranks
# as soon as one has exited.
exec sbatch "${resources[@]}" --requeue --signal=USR1@300 --open-mode=append ${options[@]+"${options[@]}"} <<SCRIPT
#!/usr/bin/env bash
export RDNET_MM_REQUEUE_MARK=$(printf '%q' "$4")/.requeue_\$SLURM_JOB_ID
rm -f -- "\$RDNET_MM_REQUEUE_MARK"
$(printf '%q ' "${launch[@]}") --resume
status=\$?
if rm -- "\$RDNET_MM_REQUEUE_MARK" 2>/dev/null; then scontrol requeue "\$SLURM_JOB_ID"; fi
exit \$status
SCRIPT
