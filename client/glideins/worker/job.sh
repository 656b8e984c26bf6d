# shellcheck shell=bash disable=SC2154  # job_script.py sets the other gw_ variables
# A glidein's batch job. It runs the site's set-up and health checks, then the worker or the site's
# start script. However it ends, it removes its scratch folder and prints a line that says how.
# Names begin with gw_, because the site's set-up lines run in this same shell.

gw_began=$(date +%s)
# An adapter sets gw_walltime_began if the walltime runs before the job does, as an image is pulled.
gw_late=$((gw_began - ${gw_walltime_began:-$gw_began}))
((gw_late > 0 && gw_late < gw_walltime)) || gw_late=0
gw_began=$((gw_began - gw_late)) gw_walltime=$((gw_walltime - gw_late))
gw_outcome=unhealthy gw_busy=0 gw_scratch='' gw_made='' gw_child='' gw_token_seen=''
gw_rechecker='' gw_tick=0 gw_chores=gw_outer_chores

# Prints the node and the batch job as `node=NAME job=ID`, in plain characters. The id is the one
# that the adapter reads, which for a task of a Slurm array is the task's own. An adapter may set
# gw_node and gw_job.
gw_whereabouts() {
    local LC_ALL=C node=${gw_node:-$HOSTNAME} job=''
    if [[ -n ${gw_job:-} ]]; then
        job=$gw_job
    elif [[ -n ${GLIDEWAY_LOCAL_JOB_ID:-} ]]; then
        job=$GLIDEWAY_LOCAL_JOB_ID
    elif [[ -n ${LSB_JOBID:-} && ${LSB_JOBINDEX:-0} != 0 ]]; then
        job="${LSB_JOBID}[$LSB_JOBINDEX]"
    elif [[ -n ${JOB_ID:-} && ${SGE_TASK_ID:-} == [0-9]* ]]; then
        job=$JOB_ID.$SGE_TASK_ID
    else
        job=${SLURM_JOB_ID:-${PBS_JOBID:-${LSB_JOBID:-${JOB_ID:-$(gw_htcondor_job)}}}}
    fi
    node=${node//[^A-Za-z0-9._-]/_} job=${job//[^A-Za-z0-9._\[\]-]/_}
    node=${node:0:100} job=${job:0:100}
    echo "node=${node:--} job=${job:--}"
}

gw_htcondor_job() {
    local name value cluster='' process=''
    [[ -r ${_CONDOR_JOB_AD:-} ]] || return
    while IFS=' =' read -r name value; do
        case $name in
        ClusterId) cluster=$value ;;
        ProcId) process=$value ;;
        esac
    done <"$_CONDOR_JOB_AD"
    echo "${cluster:+$cluster.$process}"
}

gw_fail() {
    echo "glideway: $*"
    exit 1
}

gw_set_traps() {
    trap gw_finish EXIT
    trap gw_interrupted TERM INT HUP USR2 XCPU
}

gw_interrupted() {
    echo "glideway: stopped by a signal"
    gw_outcome=unjoined
    [[ -z $gw_start_script ]] || gw_outcome=unknown
    exit 143
}

# Stops the child, removes the scratch folder, and prints the line that the client reads.
gw_finish() {
    local code=$?
    set +eux
    trap '' TERM INT HUP USR2 XCPU PIPE
    [[ -z $gw_child || ${#gw_wrapper[@]} == 0 ]] || gw_stop_wrapped
    gw_stop_children
    if [[ -n $gw_scratch ]]; then
        gw_read_result
        cd / && chmod -R u+rwX "$gw_scratch" 2>/dev/null # jobs leave read-only folders
        rm -rf --one-file-system "$gw_scratch"
        [[ -z $gw_made ]] || rmdir "$gw_made" 2>/dev/null
    fi
    printf '\nglideway-ending outcome=%s code=%d seconds=%d busy=%d %s\n' \
        "$gw_outcome" "$code" $(($(date +%s) - gw_began)) "$gw_busy" "$gw_where"
    exit "$code"
}

gw_stop_children() {
    trap '' TERM INT HUP USR2 XCPU
    [[ -z $gw_rechecker ]] || kill -TERM "$gw_rechecker" 2>/dev/null
    if [[ -n $gw_child ]]; then
        kill -TERM "$gw_child" 2>/dev/null
        gw_reap
    fi
    [[ -z $gw_rechecker ]] || wait "$gw_rechecker"
}

# Makes a shell that job.sh has started stop its own children when it ends.
gw_set_inner_traps() {
    trap gw_stop_children EXIT
    trap 'exit 143' TERM INT HUP USR2 XCPU
}

# Reads the outcome that worker.sh recorded. Pool jobs can write to that file too, so only a known
# word and a number are accepted.
gw_read_result() {
    local pattern='^(worked|unclaimed|unjoined|unhealthy|retired|unknown) (0|[1-9][0-9]{0,8})$'
    if [[ $(head -c 40 "$gw_scratch/result" 2>/dev/null) =~ $pattern ]]; then
        gw_outcome=${BASH_REMATCH[1]} gw_busy=${BASH_REMATCH[2]}
    fi
}

# Runs a command under `timeout`, with the same arguments, and does this shell's chores meanwhile.
# The command runs in the background, because bash delays traps until a foreground command ends.
gw_run() {
    timeout --kill-after=15 "$@" </dev/null &
    gw_child=$!
    while kill -0 "$gw_child" 2>/dev/null; do
        "$gw_chores"
        sleep 0.5
    done
    gw_reap
}

# The chores of the batch job's own shell, which no wrapper or image hides anything from.
gw_outer_chores() {
    ((++gw_tick % 6 == 0)) || return
    gw_copy_token
    [[ -e $gw_scratch/given/retire ]] || ! gw_asked_to_retire &>/dev/null </dev/null ||
        : >"$gw_scratch/given/retire"
}

gw_wrapped_chores() {
    [[ ! -e $gw_scratch/stop ]] || exit 143
}

# Waits for the child, and returns its exit code.
gw_reap() {
    wait "$gw_child"
    local code=$?
    kill -KILL -- "-$gw_child" 2>/dev/null # any processes that it left behind
    gw_child=''
    return "$code"
}

gw_make_scratch() {
    local parent
    parent=$(gw_scratch_parent) || gw_fail "scratch_dir names a variable that this node does not set"
    [[ $parent == /* ]] || parent=$PWD/$parent
    [[ -d $parent ]] || gw_made=$parent # removed at the end, as it is often named after the job
    gw_clear_leftovers "$parent"
    mkdir -p "$parent" && gw_scratch=$(mktemp -d "$parent/glideway.XXXXXXXX")
    [[ -n $gw_scratch ]] || gw_fail "cannot create a folder in $parent; set scratch_dir"
    gw_claim_scratch
    mkdir -p "$gw_scratch"/{given/tokens,work} || gw_fail "cannot write in $parent; set scratch_dir"
    cd "$gw_scratch/work" || exit
}

# Copies the pool token into the scratch folder if it has changed. A byte order mark and carriage
# returns are dropped, because HTCondor would take them for part of the token.
gw_copy_token() {
    local version new=$gw_scratch/given/token.new
    [[ -s $gw_token ]] && version=$(stat -Lc '%i %s %y' "$gw_token") || return
    [[ $version != "$gw_token_seen" ]] || return 0
    (umask 077 && LC_ALL=C tr -cd '\n!-~' <"$gw_token" >"$new") || return
    ((EUID)) || chown --reference="$gw_scratch/work" "$new"
    mv -f "$new" "$gw_scratch/given/tokens/pool" && gw_token_seen=$version
}

# Prints the file's path if it is executable, or else the path of an executable copy.
gw_runnable() {
    local copy=$gw_scratch/given/program.${1##*/}
    if [[ -x $1 ]]; then echo "$1"; else install -m 700 "$1" "$copy" && echo "$copy"; fi
}

gw_run_start_script() {
    local program
    program=$(gw_runnable "$gw_start_script") || gw_fail "this node cannot read $gw_start_script"
    [[ -z $gw_tarball ]] || ln -s "$gw_tarball" .
    [[ -z $gw_token ]] || export GLIDEWAY_TOKEN_FILE=$gw_scratch/given/tokens/pool
    export GLIDEWAY_RETIRE_FILE=$gw_scratch/given/retire
    echo "unknown 0" >"$gw_scratch/result"
    gw_run "$gw_walltime" "$program"
}

gw_leave_unused() {
    echo "glideway: asked to retire before it started"
    gw_outcome=retired
    [[ -z $gw_scratch ]] || echo "retired 0" >"$gw_scratch/result"
    exit 0
}

# The part of the job that the site's wrapper goes around.
gw_check_and_run() {
    gw_check_health || gw_fail "$gw_sickness"
    [[ ! -e $gw_scratch/given/retire ]] || gw_leave_unused
    if [[ -n $gw_start_script ]]; then gw_run_start_script; else gw_run_worker; fi
}

# Runs gw_check_and_run in a new bash behind the wrapper. That shell deletes its script, which shows
# that the wrapper did start it.
gw_run_wrapped() {
    local script=$gw_scratch/wrapped.sh functions code
    mapfile -t functions < <(compgen -A function gw_)
    # shellcheck disable=SC2016  # the new shell expands these
    {
        declare -p "${!gw_@}" && declare -f "${functions[@]}" &&
            printf '%s\n' 'rm "$0"' 'gw_chores=gw_wrapped_chores' gw_set_inner_traps \
                'cd "$gw_scratch/work" && gw_check_and_run'
    } >"$script" || gw_fail "cannot write in $gw_scratch; set scratch_dir"
    gw_run --foreground "$gw_walltime" "${gw_wrapper[@]}" bash "$script"
    code=$?
    [[ ! -e $script ]] ||
        gw_fail "the wrapper ${gw_wrapper[0]} ended with code $code and started nothing; check wrapper"
    return "$code"
}

# Asks the shell behind the wrapper to end, through a file, as a wrapper may not pass signals on.
gw_stop_wrapped() {
    local deadline=$((SECONDS + 17))
    [[ ! -e $gw_scratch/wrapped.sh ]] && : >"$gw_scratch/stop" || return
    while kill -0 "$gw_child" 2>/dev/null && ((SECONDS < deadline)); do sleep 0.1; done
}

gw_main() {
    set +eux +o pipefail +o noclobber +o noglob # undo any options that the site's set-up set
    unset IFS
    gw_set_traps
    export "${gw_environment[@]}" GLIDEWAY_TAG="$gw_tag" GLIDEWAY_PROFILE="$gw_profile"
    ! gw_asked_to_retire &>/dev/null </dev/null || gw_leave_unused
    gw_make_scratch
    if [[ -n $gw_token ]] && ! gw_copy_token; then
        gw_fail "this node cannot read the pool token $gw_token"
    fi
    if ((${#gw_wrapper[@]})); then gw_run_wrapped; else gw_check_and_run; fi
}

exec 2>&1
gw_where=$(gw_whereabouts)
echo "glideway-began $gw_where"
[[ -n $gw_start_script ]] || echo "glideway-jobs all joined= end" # nothing yet; see activity.sh
gw_set_traps
export "${gw_variables[@]}"
WALLTIME=$((WALLTIME > gw_late ? WALLTIME - gw_late : 1))
/bin/bash -O extglob -n -c "$gw_setup" || gw_fail "the setup lines are not valid bash"
eval "$gw_setup" # outside any function, so that what it declares is global
gw_main
