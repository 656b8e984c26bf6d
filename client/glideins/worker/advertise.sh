# shellcheck shell=bash disable=SC2154,SC2034  # it shares its variables with worker.sh
# What the worker advertises of its node: GPUs, CVMFS repositories, the health checks' attributes,
# and whether it still takes jobs. This is the first part of the script that worker.sh ends.

shopt -s extglob
healthy=true retiring=false published=''
declare -A ever_published cvmfs_works

# Sets `gpu_setting` to the line that tells HTCondor which GPUs belong to this glidein, `gpu_variable`
# to how jobs are told of theirs, and `gpu_names` to the models. Discovery is trusted only if it finds
# exactly as many as were requested. Otherwise CUDA_VISIBLE_DEVICES must name them: a guess could take
# another job's GPU.
configure_gpus() {
    local found given names=() numbered=''
    gpu_setting="MACHINE_RESOURCE_GPUs = 0" gpu_names='' gpu_variable=CUDA_VISIBLE_DEVICES
    ((gw_gpus)) || return 0
    IFS=', ' read -ra given <<<"${CUDA_VISIBLE_DEVICES:-}"
    timeout 60 "$libexec/condor_gpu_discovery" -properties -extra >"$work/gpus" 2>/dev/null
    IFS=, read -ra found < <(value_of DetectedGPUs "$work/gpus")
    if [[ ${#found[@]} == "$gw_gpus" && ${found[0]} == \"* ]]; then
        gpu_setting="MACHINE_RESOURCE_INVENTORY_GPUs = /bin/cat $work/gpus"
        mapfile -t names < <(discovered_names)
        [[ ${found[0]} != \"@(CUDA|OCL)* ]] || numbered=yes
    elif ((${#given[@]} >= gw_gpus)); then
        given=("${given[@]:0:gw_gpus}")
        mapfile -t names < <(IFS=, && driver_names "${given[*]}")
        # HTCondor would read a bare number as a count.
        [[ ${given[*]} == *[!0-9\ ]* ]] || given=("${given[@]/#/CUDA}") numbered=yes
        gpu_setting="MACHINE_RESOURCE_GPUs = ${given[*]}"
    else
        fail "cannot tell which $gw_gpus GPUs belong to this glidein; set CUDA_VISIBLE_DEVICES"
    fi
    # For the bare variable, HTCondor keeps only the digits of each id. With a pattern that does not
    # match, it keeps the whole id. One pattern cannot serve both: 23.9 does not replace a match.
    [[ -n $numbered ]] || gpu_variable+="=/^CUDA//"
    gpu_names=$(IFS=, && echo "${names[*]}" | LC_ALL=C tr -cd 'A-Za-z0-9 ,._()/+-')
}

# Prints the model of each discovered GPU. Discovery names a model only once if all GPUs share it.
discovered_names() {
    local rest name='' count pattern='DeviceName *= *"([^"]*)"(.*)'
    rest=$(<"$work/gpus")
    for ((count = 0; count < gw_gpus; count++)); do
        [[ ! $rest =~ $pattern ]] || name=${BASH_REMATCH[1]} rest=${BASH_REMATCH[2]}
        [[ -z $name ]] || echo "$name"
    done
}

# Prints the models of the GPUs with the ids $1, if NVIDIA's driver knows them.
driver_names() {
    local names
    names=$(timeout 60 nvidia-smi --query-gpu=name --format=csv,noheader "--id=$1" 2>/dev/null) &&
        echo "$names"
}

# Prints the attribute $1 of the ClassAd in the file $2.
value_of() {
    local name value
    while IFS=' =' read -r name value; do
        [[ $name != "$1" ]] || { echo "$value" && return; }
    done <"$2"
} 2>/dev/null

# Starts to check each CVMFS repository, in the background, as a broken mount can hang its reader.
# Each entry of gw_cvmfs is a repository, followed by the attributes that stand for it.
check_cvmfs() {
    local repository
    next_cvmfs_check=$((SECONDS + gw_cvmfs_interval))
    for repository in "${gw_cvmfs[@]%% *}"; do
        mkdir "$work/cvmfs/$repository.checking" 2>/dev/null || continue
        check_repository "$repository" &>/dev/null &
    done
}

check_repository() {
    local works=true
    read -r -t "$gw_health_timeout" < <(timeout -s KILL "$gw_health_timeout" ls -A "/cvmfs/$1/") ||
        works=false
    echo "$works" >"$work/cvmfs/$1.checking/result"
    mv -f "$work/cvmfs/$1.checking/result" "$work/cvmfs/$1" && rmdir "$work/cvmfs/$1.checking"
}

# Adds an attribute to `settings`. The slot's prefix keeps its name from meaning an HTCondor setting.
add_attribute() {
    settings+="SLOT_TYPE_1_$1 = ${2//\$/\$(DOLLAR)}"$'\n'
    ever_published[$1]=yes
}

add_cvmfs_attributes() {
    local entry repository works name
    for entry in "${gw_cvmfs[@]}"; do
        repository=${entry%% *} works=false
        [[ ! -e $work/cvmfs/$repository ]] || read -r works <"$work/cvmfs/$repository"
        case ${cvmfs_works[$repository]:-true}-$works in
        true-false) echo "glideway: cannot read /cvmfs/$repository, so jobs that need it stay away" ;;
        false-true) echo "glideway: /cvmfs/$repository works again" ;;
        esac
        cvmfs_works[$repository]=$works
        for name in ${entry#* }; do add_attribute "$name" "$works"; done
    done
}

# Writes the part of HTCondor's settings that changes while the worker runs. Fails if it is as before.
write_changing_settings() {
    local name value settings='' withdrawn='' names
    add_cvmfs_attributes
    while read -r name value; do add_attribute "$name" "$value"; done <"$scratch/given/attributes"
    settings+="GlidewayHealthy = $healthy"$'\n'"GlidewayRetiring = $retiring"$'\n'
    [[ -z $closed ]] || settings+=$'CLAIM_WORKLIFE = 0\n' # each claim ends with its job
    [[ $settings != "$published" ]] || return
    # What a check has stopped printing is undefined; the lines that follow set the rest again.
    for name in "${!ever_published[@]}"; do withdrawn+="SLOT_TYPE_1_$name = undefined"$'\n'; done
    names=${!ever_published[*]}
    # shellcheck disable=SC2016  # these are HTCondor's macros
    printf '%s\n' "$withdrawn$settings" \
        'STARTD_ATTRS = $(STARTD_ATTRS) GlidewayHealthy GlidewayRetiring GLIDEIN_ToRetire' \
        'SLOT_TYPE_1_STARTD_ATTRS = $(SLOT_TYPE_1_STARTD_ATTRS) '"$names" >"$work/changing.new" &&
        mv -f "$work/changing.new" "$work/changing_config" && published=$settings
}

