# shellcheck shell=bash disable=SC2154  # it shares the gw_ variables with job.sh
# Removes the scratch folders, and so the copies of the pool token, that killed glideins left.
# scratch_dir may be shared with other nodes, containers and accounts, so a folder is removed only
# if it is this account's, and its file `owner` proves that its glidein is dead.

# Prints a name for the set of processes that this shell can see, or `-` if there is none.
gw_process_space() {
    local boot space
    if read -r boot </proc/sys/kernel/random/boot_id && space=$(readlink /proc/self/ns/pid); then
        echo "$boot.${space//[^0-9]/}"
    else
        echo -
    fi 2>/dev/null
}

# Sets gw_process to the id, state and start time of the process $1, which may be `self`.
gw_read_process() {
    local line pattern='^([0-9]+) .*\) ([A-Za-z])( -?[0-9]+){18} ([0-9]+) '
    read -r line 2>/dev/null <"/proc/$1/stat" && [[ $line =~ $pattern ]] &&
        gw_process=("${BASH_REMATCH[1]}" "${BASH_REMATCH[2]}" "${BASH_REMATCH[4]}")
}

# Whether the process $1, which started at $2, has surely ended. Its id may have gone to another.
gw_has_ended() {
    [[ -e /proc/$1 ]] || return 0
    gw_read_process "$1" && [[ ${gw_process[1]} == Z || ${gw_process[2]} != "$2" ]]
}

# Records who uses the scratch folder, and a time by which it has surely ended.
gw_claim_scratch() {
    local owner='- 0 0'
    ! gw_read_process self || owner="$(gw_process_space) ${gw_process[0]} ${gw_process[2]}"
    echo "$owner $((gw_began + gw_walltime + 3600))" >"$gw_scratch/owner"
}

# Whether the folder $1 is that of a dead glidein. $2 is from gw_process_space.
gw_is_leftover() {
    local pattern='^([0-9a-f.-]+) ([0-9]{1,9}) ([0-9]{1,18}) ([1-9][0-9]{0,11})$'
    [[ ! -L $1 && -d $1 && -O $1 && ! -L $1/owner && -f $1/owner ]] || return
    [[ $(timeout 10 head -c 200 "$1/owner" 2>/dev/null) =~ $pattern ]] || return
    if [[ $2 != - && ${BASH_REMATCH[1]} == "$2" ]]; then
        gw_has_ended "${BASH_REMATCH[2]}" "${BASH_REMATCH[3]}"
    else
        ((BASH_REMATCH[4] < gw_began))
    fi
}

# Clears the folder $1 for about a minute at most. `owner` goes last, so the next one can go on.
gw_clear_leftovers() {
    local folder space deadline=$((SECONDS + 30))
    space=$(gw_process_space)
    for folder in "$1"/glideway.????????; do
        ((SECONDS < deadline)) || return 0
        gw_is_leftover "$folder" "$space" || continue
        echo "glideway: removing $folder, which a dead glidein left"
        {
            timeout 10 rm -rf --one-file-system "$folder/given"
            timeout 10 chmod -R u+rwX "$folder" # jobs leave read-only folders
            timeout 20 rm -rf --one-file-system "$folder"/{given,work} &&
                timeout 10 rm -rf --one-file-system "$folder"
        } 2>/dev/null
    done
}
