#!/bin/bash
# Run a job, and after a failure do what `faultbook triage` advises: requeue it, requeue it without a bad host, or stop.
# Give it the arguments that you would give to sbatch, from a folder that the nodes share, with faultbook on the PATH:
#
#   sbatch requeue.sbatch --nodes=4 train.sbatch
#
# The job needs no change, but it should resume from its newest checkpoint. It is retried at most RETRIES times, 3 by
# default. Its log is attempt-JOBID.log, so leave out --output, and put hosts that you already avoid in EXCLUDE.
#
# The decision is a small job of its own, because a time limit, a preemption or a dead node also ends the job's script.
#SBATCH --job-name=requeue
#SBATCH --output=requeue.log
#SBATCH --open-mode=append
#SBATCH --ntasks=1
#SBATCH --mem=1G
#SBATCH --time=10
set -euo pipefail
export RETRIES=${RETRIES:-3} EXCLUDE=${EXCLUDE:-} ATTEMPT=${ATTEMPT:-0}

stop() {
    echo "Stopping: $*"
    exit 1
}

if [ "$ATTEMPT" -gt 0 ]; then
    log=attempt-$FAILED_JOB.log
    # triage exits with 1 when it finds a failure, and with 2 when it cannot read the log.
    faultbook triage --json "$log" >"attempt-$FAILED_JOB.json" || [ $? = 1 ] || stop "$log cannot be read."
    read -r action cause hosts < <(python3 -c '
import json, sys
first = (json.load(sys.stdin)["findings"] or [{"action": "investigate", "cause": "unknown"}])[0]
print(first["action"], first["cause"], *first.get("hosts", ()))' <"attempt-$FAILED_JOB.json")
    echo "Job $FAILED_JOB failed: $cause${hosts:+ on $hosts}. The action is $action."

    case $action in
    requeue) ;;
    exclude_hosts)
        read -ra names <<<"$hosts"
        for host in "${names[@]}"; do
            # A log may give a host with its domain, or by a name that Slurm does not know.
            node=$(sinfo --noheader --Node --format=%N | grep -Fx -e "$host" -e "${host%%.*}" | sed -n 1p) ||
                stop "Slurm has no node called $host."
            EXCLUDE=${EXCLUDE:+$EXCLUDE,}$node
        done
        ;;
    *) stop "a retry would not help. Run \`faultbook triage $log\`." ;;
    esac
    [ "$ATTEMPT" -le "$RETRIES" ] || stop "it has been retried $RETRIES times."
fi

# Or the job's own srun would take this small job's CPUs and memory for its own.
unset $(compgen -e SLURM_ | grep -vx SLURM_CONF)
job=$(sbatch --parsable --no-requeue --output=attempt-%j.log --error=attempt-%j.log ${EXCLUDE:+"--exclude=$EXCLUDE"} "$@")
export FAILED_JOB=${job%%;*} ATTEMPT=$((ATTEMPT + 1))
echo "Attempt $ATTEMPT is job $FAILED_JOB${EXCLUDE:+, without $EXCLUDE}."
# This script again, if that job fails. To end the chain, cancel the job: triage stops at a cancellation.
sbatch --quiet --dependency="afternotok:$FAILED_JOB" --kill-on-invalid-dep=yes "$0" "$@"
