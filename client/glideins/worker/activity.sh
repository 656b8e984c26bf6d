# shellcheck shell=bash disable=SC2154,SC2034  # it shares its variables with worker.sh
# Tells the log what the pool's jobs did, in the lines that activity/lines.py describes and reads.
# The startd's history gives the times of a job that has ended, but calls every job completed. Only
# the starter's exit hook is told whether the job ended by itself, so it leaves a note if it did.

noting=yes joined='' stopped='' period=1 news='' told='' outlasted='' ended_jobs=0
told_at=0 lines_since_all=0 bytes_since_all=0 bytes_told=0
declare -A job_ad work_rows running_jobs owners

# Sets `now` to the seconds since the glidein began.
read_clock() {
    printf -v now '%(%s)T' -1
    ((now = now > gw_began ? now - gw_began : 0))
}

# Reads the job's ad on standard input into `job_ad`, and sets `run` to a name for this run of the job.
# The numbers are checked, because bash would run commands that it finds in arithmetic.
read_job_ad() {
    local LC_ALL=C name value
    job_ad=()
    while read -r name _ value; do
        case ${name,,} in
        owner | acctgroup | accountinggroup)
            [[ $value != \"*\" ]] || job_ad[${name,,}]=${value:1:${#value}-2}
            ;;
        clusterid | procid | qdate | jobruncount | numjobstarts | cpusprovisioned | requestcpus | \
            completiondate | remotewallclocktime)
            [[ ! $value =~ ^(0|[1-9][0-9]{0,10})(\.[0-9]*)?$ ]] ||
                job_ad[${name,,}]=${BASH_REMATCH[1]}
            ;;
        maxruntime | successcheckpointexitcode) [[ $value == undefined ]] || job_ad[${name,,}]=1 ;;
        esac
    done
    run=${job_ad[clusterid]:-0}.${job_ad[procid]:-0}.${job_ad[qdate]:-0}.${job_ad[jobruncount]:-0}
}

# Writes the exit hook, and sets `hook_settings`. A starter has only one set of hooks, and runs no
# job if it cannot run them.
configure_exit_hook() {
    local hook=$work/hook/job_exit site=${gw_site_config[*]}
    hook_settings=("STARTER_JOB_HOOK_KEYWORD = GLIDEWAY" "GLIDEWAY_HOOK_JOB_EXIT = $hook")
    # shellcheck disable=SC2016  # the hook expands these. With -p, it ignores the job's BASH_ENV.
    mkdir -m 700 "$work/hook" &&
        printf '%s\n' "#!$BASH -p" "$(declare -f read_job_ad)" 'declare -A job_ad; read_job_ad' \
            '[[ $1 != exit ]] || printf "%(%s)T\n" -1 >"${0%/*}/$run"' >"$hook" && chmod 700 "$hook"
    [[ ${site^^} == *JOB_HOOK_KEYWORD* ]] || ! "$hook" test </dev/null || return 0
    noting='' hook_settings=()
    echo "glideway: cannot tell which jobs complete, as condor_config sets a job hook," \
        "or programs cannot run in scratch_dir"
    echo "glideway-jobs unknown joined= end"
}

# Appends $1 to `owner`, percent-encoded, and cut to about 128 characters.
append_name() {
    local LC_ALL=C rest=${1:0:256} encoded='' byte
    rest=${rest//\\\"/\"}
    [[ $rest == *[!A-Za-z0-9._@-]* ]] || encoded=${rest:0:128} rest=''
    while [[ -n $rest ]] && ((${#encoded} < 128)); do
        byte=${rest:0:1} rest=${rest:1}
        if [[ $byte != [A-Za-z0-9._@-] ]]; then
            printf -v byte %d "'$byte"
            printf -v byte %%%02X $((byte & 255))
        fi
        encoded+=$byte
    done
    owner+=$encoded
}

# Sets `owner` to "user,group" for the job in `job_ad`. After 100 owners, the rest have no name.
find_owner() {
    local group=${job_ad[acctgroup]} both=${job_ad[accountinggroup]}
    [[ -n $group || $both != *.* ]] || group=${both%.*}
    owner=''
    append_name "${job_ad[owner]}"
    owner+=,
    append_name "${group:-$both}"
    [[ -n ${owners[$owner]} ]] || ((${#owners[@]} < 100)) || owner=,
    owners[$owner]=yes
}

# Adds a row, "fate,start,end,core-seconds,jobs,user,group", to `work_rows`. It is merged with one
# that is alike, and starts and ends in the same periods.
add_row() {
    local IFS=, key new old
    # shellcheck disable=SC2206  # a row has no wildcard, and `read <<<` would write a file
    new=($1)
    key=${new[0]},$((new[1] / period)),$((new[2] / period)),${new[5]},${new[6]}
    if [[ -n ${work_rows[$key]} ]]; then
        # shellcheck disable=SC2206
        old=(${work_rows[$key]})
        ((new[1] = old[1] < new[1] ? old[1] : new[1], new[2] = old[2] > new[2] ? old[2] : new[2]))
        ((new[3] += old[3], new[4] += old[4]))
    fi
    work_rows[$key]=${new[0]},${new[1]},${new[2]},${new[3]},${new[4]},${new[5]},${new[6]}
}

# Doubles the period until 100 rows are left, or no more can be merged.
merge_rows() {
    local row rows
    while ((${#work_rows[@]} > 100 && period <= gw_lifetime * 2)); do
        rows=("${work_rows[@]}") work_rows=() period=$((period * 2))
        for row in "${rows[@]}"; do add_row "$row"; done
    done
}

# Notes that the worker could take jobs at the time $1, unless it could before.
note_joined() {
    ((joined = ${joined:-$1} < $1 ? ${joined:-$1} : $1))
}

# Counts the job in `job_ad`, which ran from $1 to $2 on $3 cores. $4 is when it ended by itself, if it did.
count_job() {
    local fate=killed row
    # One that ended well before the worker stopped, and yet was still there, was sending its output.
    if [[ -n $4 ]] && (($2 < ${stopped:-$gw_lifetime} || $4 >= $2 - 1)); then
        fate=completed
    elif (($2 >= gw_lifetime - 1)); then
        fate=outlasted
        if [[ -z ${job_ad[successcheckpointexitcode]} ]] && ((${#outlasted} < 5000)); then
            outlasted+=" job,${run%.*},$(($2 - $1)),${job_ad[numjobstarts]:-0},${job_ad[maxruntime]:-0}"
        fi
    fi
    find_owner
    row=$fate,$1,$2,$((($2 - $1) * $3)),1,$owner
    add_row "$row"
    merge_rows
    ((${#news} > 4000)) || news+=" $row"
    note_joined "$1"
}

# Counts the jobs that have ended since the last call, and sets `ended_jobs` to their number.
note_ended_jobs() {
    local file start end exited taken=()
    ended_jobs=0
    for file in "$work"/history/history.*; do
        [[ -f $file ]] || continue
        read_job_ad <"$file"
        taken+=("$file" "$work/hook/$run") exited='' ended_jobs=$((ended_jobs + 1))
        [[ ! -f $work/hook/$run ]] || read -r exited <"$work/hook/$run"
        if [[ $exited =~ ^[1-9][0-9]{0,10}$ ]]; then exited=$((exited - gw_began)); else exited=''; fi
        end=$((${job_ad[completiondate]:-0} - gw_began))
        ((end >= 0)) || continue
        start=$((end - ${job_ad[remotewallclocktime]:-0}))
        count_job $((start > 0 ? start : 0)) "$end" \
            "${job_ad[cpusprovisioned]:-${job_ad[requestcpus]:-1}}" "$exited"
    done
    ((ended_jobs == 0)) || rm -f "${taken[@]}"
}

# Keeps "start,cores,user,group" in `running_jobs` for each folder in `job_cpus`.
note_running_jobs() {
    local folder file
    local -A before
    for folder in "${!running_jobs[@]}"; do before[$folder]=${running_jobs[$folder]}; done
    running_jobs=()
    for folder in "${!job_cpus[@]}"; do
        for file in "$folder"/{.,scratch,htcondor}/.job.ad; do
            [[ -z ${before[$folder]} && -f $file ]] || continue
            read_job_ad <"$file"
            find_owner
            before[$folder]=$now,${job_cpus[$folder]},$owner
            note_joined "$now"
        done
        [[ -z ${before[$folder]} ]] || running_jobs[$folder]=${before[$folder]}
    done
}

# Sets `running` to a word for each owner of running jobs. Its start is the mean over their cores.
describe_running() {
    local job start cpus name
    local -A starts cores jobs
    for job in "${running_jobs[@]}"; do
        start=${job%%,*} cpus=${job#*,} name=${job#*,*,}
        cpus=${cpus%%,*}
        starts[$name]=$((${starts[$name]:-0} + start * cpus))
        cores[$name]=$((${cores[$name]:-0} + cpus)) jobs[$name]=$((${jobs[$name]:-0} + 1))
    done
    running=''
    for name in "${!jobs[@]}"; do
        start=${starts[$name]} cpus=${cores[$name]}
        running+=" running,$((start / cpus)),$cpus,${jobs[$name]},$name"
    done
}

# Prints a line if anything has changed. With the argument `all`, it prints one that says everything.
# Such a line also comes often enough for the log's tail to hold one. After 512 KB, lines are a
# hundredth of the glidein's age apart, so that the log's size does not grow with the number of jobs.
tell_activity() {
    local line
    [[ -n $noting ]] || return 0
    [[ -n $1 ]] || ((bytes_told < 524288 || now - told_at > now / 100)) || return 0
    describe_running
    [[ -n $1$news || $joined$running != "$told" ]] || return 0
    if [[ -n $1 ]] || ((bytes_told == 0 || lines_since_all >= 50 || bytes_since_all > 65536 ||
        ${#news} > 4000)); then
        line=$'\n'"glideway-jobs all joined=$joined${work_rows[*]:+ ${work_rows[*]}}"
        lines_since_all=0 bytes_since_all=0
    else
        line="glideway-jobs more joined=$joined$news"
    fi
    line+="$running$outlasted end"
    echo "$line"
    ((lines_since_all += 1, bytes_since_all += ${#line}, bytes_told += ${#line}))
    told=$joined$running told_at=$now news=''
}

# Looks at the jobs: first the ended ones, so that no job counts as both ended and running.
note_jobs() {
    note_ended_jobs
    count_used_cpus
    read_clock
    note_running_jobs
}
