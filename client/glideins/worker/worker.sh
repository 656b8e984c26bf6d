# shellcheck shell=bash disable=SC2154,SC2034  # it shares variables with given/settings and the parts before it
# Runs an HTCondor startd until it has been idle for too long or must leave, and records the outcome
# for job.sh. If the site sets an image, this script runs inside it.

scratch=$1 work=$1/work
startd='' query='' problem='' outcome=unhealthy recorded='' closed='' cpu_seconds=0
declare -A job_cpus

fail() {
    problem=$*
    exit 1
}

# If the batch system is HTCondor too, its variables must not configure this worker.
forget_outer_htcondor() {
    local name
    for name in $(compgen -e); do
        case ${name^^} in
        _CONDOR_ANCESTOR_*) ;; # kept: the outer startd tracks our processes by these
        _CONDOR_* | CONDOR_*) unset "$name" ;;
        esac
    done
}

find_htcondor() {
    local found folders=$PATH:/usr/sbin
    if [[ -d $scratch/given/condor ]]; then
        folders=$(printf '%s:' "$scratch"/given/condor/{.,*,*/usr}/sbin)
    fi
    found=$(PATH=${folders%:} && type -P condor_startd) ||
        fail "found no condor_startd; install HTCondor on the nodes, or set tarball or image"
    release=$(readlink -f "$found") && release=${release%/*/*}
    libexec=$release/libexec
    [[ ! -d $libexec/condor ]] || libexec+=/condor
    # Pool jobs that ask for a container need this, and HTCondor does not search PATH for it.
    apptainer=$(type -P "$libexec/apptainer" apptainer singularity | head -n 1)
}

configure() {
    id=$gw_tag.$(od -An -N6 -tx1 /dev/urandom | tr -d ' ')
    retire_time=$((gw_began + gw_lifetime))
    export CONDOR_CONFIG=$work/condor_config
    mkdir -p "$work"/{log,execute,spool,cvmfs,history} || fail "cannot write in $work"
    check_cvmfs
    configure_gpus
    configure_exit_hook
    wait # for CVMFS: the server learns what a kind offers from a worker's first ad
    write_changing_settings || fail "cannot write in $work"
    {
        printf '%s = %s\n' RELEASE_DIR "$release" LIBEXEC "$libexec" LOCAL_DIR "$work" \
            SEC_TOKEN_DIRECTORY "$scratch/given/tokens" STARTD_NAME "$id" \
            SINGULARITY "$apptainer" ENVIRONMENT_FOR_AssignedGPUs "$gpu_variable" \
            GlidewayId "\"$id\"" GlidewayRetireTime "$retire_time" \
            GLIDEIN_ToRetire $((gw_began + gw_accepts_for)) GPU_NAMES "\"$gpu_names\""
        printf '%s\n' "${gw_condor_config[@]}" "$gpu_setting" "${hook_settings[@]}" \
            "${gw_site_config[@]}" "include : $work/changing_config"
    } >"$CONDOR_CONFIG"
}

is_in_pool() {
    timeout 10 "$release/bin/condor_status" -startd -limit 1 -af GlidewayId \
        -constraint "GlidewayId == \"$id\"" &>"$work/log/QueryLog" &
    query=$!
    wait "$query" # a signal interrupts `wait`, but not a foreground command
    query=''
    [[ $(tail -n 1 "$work/log/QueryLog") == "$id" ]]
}

# Sets `used` to the CPUs that jobs hold now. Each job has a folder, with its slot's ad.
count_used_cpus() {
    local ad cpus
    local -A known
    for ad in "${!job_cpus[@]}"; do known[$ad]=${job_cpus[$ad]}; done
    used=0 job_cpus=()
    for ad in "$work"/execute/dir_*/{.,scratch,htcondor}/.machine.ad; do
        [[ -f $ad && -z ${job_cpus[${ad%/*/*}]} ]] || continue
        cpus=${known[${ad%/*/*}]:-$(value_of Cpus "$ad")}
        [[ $cpus =~ ^[1-9][0-9]{0,5}$ ]] || continue
        job_cpus[${ad%/*/*}]=$cpus
        ((used += cpus))
    done
}

# Whether a job has run since the last look. It may already have ended.
had_a_job() {
    ((ended_jobs)) || [[ $(echo "$work"/execute/dir_*) != *'*' ]]
}

# Writes the outcome so far, and the busy seconds, for job.sh to read.
record() {
    outcome=$1
    local result="$outcome $((cpu_seconds / gw_cpus))"
    [[ $result == "$recorded" ]] || echo "$result" >"$scratch/result"
    recorded=$result
}

# Sets `closed` to the outcome of a worker without jobs, once this one must take no more.
close_if_due() {
    local why
    if [[ $healthy == true && -e $scratch/given/unhealthy ]]; then
        why="the node is unhealthy" healthy=false closed=unhealthy
    elif [[ -n $closed ]]; then
        return
    elif [[ -e $scratch/given/retire ]]; then
        why="asked to retire" retiring=true closed=retired
    elif [[ $outcome != unjoined ]] && ((gw_accepts_for < gw_lifetime && SECONDS >= closes)); then
        why="accept_jobs_for has passed" retiring=true closed=retired
    else
        return
    fi
    echo "glideway: $why; taking no more jobs, and leaving when the running ones end"
}

# Brings the worker's ad up to date. SIGHUP would kill a startd that has only just started.
update_ad() {
    ((SECONDS < next_cvmfs_check)) || check_cvmfs
    [[ $outcome != unjoined ]] && write_changing_settings && kill -HUP "$startd"
}

# Checks on the startd every second, until it exits, fails to join in time, or reaches its lifetime.
watch() {
    local began=$SECONDS looked=$SECONDS active=$SECONDS next_query=$SECONDS leaving=''
    local retires=$((SECONDS + retire_time - $(date +%s)))
    local closes=$((retires - gw_lifetime + gw_accepts_for))
    record unjoined
    while sleep 1 && kill -0 "$startd" 2>/dev/null; do
        note_jobs
        ((cpu_seconds += used * (SECONDS - looked), looked = SECONDS))
        if had_a_job; then
            active=$SECONDS && record worked
        elif [[ $outcome == unjoined ]] && ((SECONDS >= next_query)); then
            if is_in_pool; then
                active=$SECONDS && record unclaimed
                read_clock
                note_joined "$now"
            fi
            next_query=$((SECONDS + (SECONDS - began) / 4)) # less and less often
        fi
        tell_activity
        close_if_due
        update_ad
        if [[ -n $closed ]] && ((active < looked)); then
            # Not sooner: a graceful shutdown evicts a job that waives its retirement time.
            [[ $outcome == worked ]] || record "$closed"
            [[ -n $leaving ]] || kill -TERM "$startd"
            leaving=yes
        fi
        if [[ $outcome == unjoined ]]; then
            ((SECONDS - began < gw_join_timeout && SECONDS < retires)) ||
                fail "the collector did not accept this worker in $((SECONDS - began)) s"
        elif ((SECONDS >= retires)); then
            echo "glideway: shutting down before the walltime" && return
        elif [[ -z $leaving ]] && ((SECONDS - active >= gw_idle_exit)); then
            echo "glideway: leaving after $gw_idle_exit s without a job"
            kill -TERM "$startd" # gracefully: a job that has just begun runs to its end
            leaving=yes
        fi
    done
    wait "$startd"
    local code=$?
    [[ -z $closed || -z $leaving ]] || return 0
    [[ $outcome != unjoined ]] || record unhealthy
    [[ $outcome != unhealthy && $code =~ ^(0|99)$ ]] || fail "condor_startd ended with code $code"
}

stop_startd() {
    local deadline=$((SECONDS + 10))
    kill -QUIT "$startd" 2>/dev/null || return
    while kill -0 "$startd" 2>/dev/null && ((SECONDS < deadline)); do sleep 0.1; done
    kill -KILL "$startd" 2>/dev/null
}

# Prints the last $1 bytes of each of the files that follow.
print_logs() {
    local log
    for log in "${@:2}"; do
        [[ -s $log ]] && printf '\n--- %s\n' "${log##*/}" && tail -c "$1" "$log"
    done
}

# Prints the last three lines of the startd's log that look like errors.
print_complaints() {
    local line
    tail -n 500 "$work/StartLog" 2>/dev/null | while IFS= read -r line; do
        [[ ${line,,} != *@(error|denied|fail)* || $line == *D_ERROR* ]] || echo "${line:0:300}"
    done | tail -n 3
}

finish() {
    local code=$?
    trap '' TERM INT HUP
    [[ -z $query ]] || kill "$query" 2>/dev/null
    if [[ -n $startd ]]; then
        cp "$work/log/StartLog" "$work/StartLog" 2>/dev/null
        note_jobs
        tell_activity # now, as SIGKILL may follow
        stopped=$((now < gw_lifetime ? now : gw_lifetime))
        stop_startd
        note_jobs
    fi
    [[ -z $gw_whole_logs ]] || print_logs 1000000 "$work"/log/*Log* | head -c 8000000
    [[ -z $startd ]] || tell_activity all
    # StartLog was copied before the startd was stopped, so it ends with the error, not the shutdown.
    if [[ ($outcome != worked && -z $closed) || $code != 0 ]]; then
        print_complaints >"$work/complaints"
        print_logs 600 "$work"/{StartLog,log/QueryLog,log/output,complaints}
    fi
    [[ -z $problem ]] || printf '\nglideway: %s\n' "$problem"
    exit "$code"
}

forget_outer_htcondor
# shellcheck source=/dev/null
source "$scratch/given/settings"
trap finish EXIT
trap 'exit 143' TERM INT HUP
cd "$work" || exit
find_htcondor
configure
"$release/sbin/condor_startd" -f &>"$work/log/output" &
startd=$!
watch
