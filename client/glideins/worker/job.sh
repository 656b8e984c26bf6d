# shellcheck shell=bash disable=SC2154  # job_script.py sets the other gw_ variables
# A glidein's batch job. It runs the site's set-up and health checks, then the worker or the site's
# start script. However it ends, it removes its scratch folder and prints a line that says how.
# Names begin with gw_, because the site's set-up lines run in this same shell.

gw_began=$(date +%s)
gw_outcome=unhealthy gw_busy=0 gw_scratch='' gw_made='' gw_child='' gw_token_seen='' gw_owner=''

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
    if [[ -n $gw_child ]]; then
        kill -TERM "$gw_child" 2>/dev/null
        gw_reap
    fi
    if [[ -n $gw_scratch ]]; then
        gw_read_result
        cd / && chmod -R u+rwX "$gw_scratch" 2>/dev/null # jobs leave read-only folders
        rm -rf --one-file-system "$gw_scratch"
        [[ -z $gw_made ]] || rmdir "$gw_made" 2>/dev/null
    fi
    printf '\nglideway-ending outcome=%s code=%d seconds=%d busy=%d\n' \
        "$gw_outcome" "$code" $(($(date +%s) - gw_began)) "$gw_busy"
    exit "$code"
}

# Reads the outcome that worker.sh recorded. Pool jobs can write to that file too, so only a known
# word and a number are accepted.
gw_read_result() {
    local pattern='^(worked|unclaimed|unjoined|unhealthy) (0|[1-9][0-9]{0,8})$'
    if [[ $(head -c 40 "$gw_scratch/result" 2>/dev/null) =~ $pattern ]]; then
        gw_outcome=${BASH_REMATCH[1]} gw_busy=${BASH_REMATCH[2]}
    fi
}

# Runs a command under `timeout`, with the same arguments, and keeps the token's copy up to date.
# The command runs in the background, because bash delays traps until a foreground command ends.
gw_run() {
    timeout --kill-after=15 "$@" </dev/null &
    gw_child=$!
    local tick=0
    while kill -0 "$gw_child" 2>/dev/null; do
        ((++tick % 10)) || gw_copy_token
        sleep 0.5
    done
    gw_reap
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
    mkdir -p "$parent" && gw_scratch=$(mktemp -d "$parent/glideway.XXXXXXXX")
    [[ -n $gw_scratch ]] || gw_fail "cannot create a folder in $parent; set scratch_dir"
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
    [[ -z $gw_owner ]] || chown "$gw_owner" "$new"
    mv -f "$new" "$gw_scratch/given/tokens/pool" && gw_token_seen=$version
}

# Prints the file's path if it is executable, or else the path of an executable copy.
gw_runnable() {
    local copy=$gw_scratch/given/program.${1##*/}
    if [[ -x $1 ]]; then echo "$1"; else install -m 700 "$1" "$copy" && echo "$copy"; fi
}

gw_check_health() {
    local check program
    for check in "${gw_checks[@]}"; do
        program=$(gw_runnable "$check") || gw_fail "this node cannot read the health check $check"
        gw_run "$gw_health_timeout" "$program"
        case $? in
        0) ;;
        124 | 137) gw_fail "the health check $check took more than $gw_health_timeout s" ;;
        *) gw_fail "the health check $check failed with code $?" ;;
        esac
    done
}

gw_run_start_script() {
    local program
    program=$(gw_runnable "$gw_start_script") || gw_fail "this node cannot read $gw_start_script"
    [[ -z $gw_tarball ]] || ln -s "$gw_tarball" .
    [[ -z $gw_token ]] || export GLIDEWAY_TOKEN_FILE=$gw_scratch/given/tokens/pool
    gw_outcome=unknown
    gw_run "$gw_walltime" "$program"
}

gw_main() {
    set +eux +o pipefail +o noclobber +o noglob # undo any options that the site's set-up set
    unset IFS
    gw_set_traps
    export "${gw_environment[@]}" GLIDEWAY_TAG="$gw_tag"
    gw_make_scratch
    if [[ -n $gw_token ]] && ! gw_copy_token; then
        gw_fail "this node cannot read the pool token $gw_token"
    fi
    gw_check_health
    if [[ -n $gw_start_script ]]; then gw_run_start_script; else gw_run_worker; fi
}

exec 2>&1
gw_set_traps
export "${gw_variables[@]}"
/bin/bash -O extglob -n -c "$gw_setup" || gw_fail "the setup lines are not valid bash"
eval "$gw_setup" # outside any function, so that what it declares is global
gw_main
