# shellcheck shell=bash disable=SC2154,SC2034  # it shares the gw_ variables with job.sh
# Runs the site's health checks, outside the image, and hands their attributes to the worker.

# Runs every check, and writes given/attributes. If one fails, it sets gw_sickness and fails too.
# With an argument, it prints nothing of the checks that pass.
gw_check_health() {
    local quiet=${1:-} check program code out=$gw_scratch/check.out errors=$gw_scratch/check.err
    local attributes=$gw_scratch/given/attributes found=''
    for check in "${gw_checks[@]}"; do
        gw_sickness="this node cannot read the health check $check"
        program=$(gw_runnable "$check") || return
        gw_sickness="cannot write in $gw_scratch; set scratch_dir"
        : >"$out" && : >"$errors" || return
        # shellcheck disable=SC2016  # redirecting gw_run itself would divert a trap's output too
        gw_run "$gw_health_timeout" bash -c 'exec "$0" >"$1" 2>"$2"' "$program" "$out" "$errors"
        code=$?
        [[ -n $quiet && $code == 0 ]] || tail -q -c 100000 "$out" "$errors"
        case $code in
        0) found+=$(head -c 100000 "$out")$'\n' ;;
        124 | 137) gw_sickness="the health check $check took more than $gw_health_timeout s" ;;
        *) gw_sickness="the health check $check failed with code $code" ;;
        esac
        ((code == 0)) || return
    done
    gw_sickness="cannot write in $gw_scratch; set scratch_dir"
    gw_pick_attributes "$quiet" <<<"$found" 3>"$attributes.new" && chmod 644 "$attributes.new" &&
        mv -f "$attributes.new" "$attributes"
}

# Writes `Name value` to descriptor 3 for each line `Name = literal`, and says which it leaves out.
gw_pick_attributes() {
    local LC_ALL=C quiet=$1 line name value why count=0
    local assignment='^[[:blank:]]*([A-Za-z_][A-Za-z0-9_]{0,127})[[:blank:]]*=[[:blank:]]*(.*[^[:space:]])'
    local number='-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,20})?(e[-+]?[0-9]{1,2})?'
    local text='"[] !#-[^-~]{0,1000}"' # printable ASCII, without a quote or a backslash
    local literal="^(true|false|$number|$text)\$"
    while IFS= read -r line; do
        [[ $line =~ $assignment ]] || continue
        name=${BASH_REMATCH[1]} value=${BASH_REMATCH[2]}
        if [[ ${name,,} =~ $gw_protected ]]; then
            why="Glideway, HTCondor or the settings set it"
        elif [[ ! ${value,,} =~ $literal ]]; then
            why="its value is not true, false, a number, or plain text in double quotes"
        elif ((++count > 100)); then
            why="the checks print more than 100 attributes"
        else
            echo "$name $value" >&3 || return
            continue
        fi
        [[ -n $quiet ]] || echo "glideway: ignoring $name from a health check: $why"
    done
}

gw_start_rechecking() {
    ((gw_health_interval && ${#gw_checks[@]})) || return 0
    gw_recheck &
    gw_rechecker=$!
}

# Repeats the checks until one fails, and then leaves the cause in given/unhealthy.
gw_recheck() {
    local due
    gw_chores=: gw_child='' gw_rechecker=''
    gw_set_inner_traps
    mkdir -p "$gw_scratch/checks" # pool jobs can plant files in work/
    cd "$gw_scratch/checks" || cd / || exit
    while :; do
        due=$((SECONDS + gw_health_interval))
        while ((SECONDS < due)); do sleep 0.5; done
        kill -0 $$ 2>/dev/null || exit
        gw_check_health quiet || break
    done
    echo "glideway: $gw_sickness"
    echo "$gw_sickness" >"$gw_scratch/given/unhealthy"
}
