#!/usr/bin/env bash
[[ $# -ge 4 ]] || { echo "usage: $0 PARTITION JOB_NAME CONFIG CHECKPOINT [OPTION...]" >&2; exit 2; }
exec bash "$(dirname "$0")/_srun.sh" "$1" "$2" test "${@:3}"
