# shellcheck shell=bash disable=SC2154,SC2034  # it shares the gw_ variables with job.sh
# Starts worker.sh with no more rights than it needs. In the scratch folder, `given` is for the
# worker to read, and `work` and `result` to write. Pool jobs may plant links in `work`, so
# nothing out here opens a file in it.

gw_run_worker() {
    local prefix=() seen_as=$gw_scratch
    gw_hand_over || gw_fail "cannot write in $gw_scratch; set scratch_dir"
    [[ -z $gw_tarball ]] || gw_unpack
    ((EUID)) || gw_drop_root
    [[ -z $gw_image ]] || gw_contain
    gw_run --foreground "$gw_walltime" "${prefix[@]}" bash "$seen_as/given/worker.sh" "$seen_as"
}

gw_hand_over() {
    local name
    gw_worker_script >"$gw_scratch/given/worker.sh" && : >"$gw_scratch/result" || return
    {
        declare -p gw_began gw_tag gw_cpus gw_gpus gw_lifetime gw_idle_exit gw_join_timeout \
            gw_whole_logs gw_condor_config gw_site_config
        for name in "${gw_variables[@]%%=*}" "${gw_environment[@]%%=*}" CUDA_VISIBLE_DEVICES; do
            [[ -z ${!name+set} ]] || printf 'export %s=%q\n' "$name" "${!name}"
        done
    } >"$gw_scratch/given/settings"
}

gw_unpack() {
    mkdir "$gw_scratch/given/condor"
    gw_run "$gw_walltime" tar --no-same-owner -C "$gw_scratch/given/condor" -xf "$gw_tarball" ||
        gw_fail "cannot unpack $gw_tarball"
}

gw_drop_root() {
    gw_owner=$(id -u nobody):$(id -g nobody)
    chgrp -hR "${gw_owner#*:}" "$gw_scratch" && chmod -R g+rX,g-w "$gw_scratch" &&
        chown "$gw_owner" "$gw_scratch"/{work,result} ||
        echo "glideway: cannot hand $gw_scratch to the user nobody"
    gw_token_seen=''
    gw_copy_token
    prefix=("$(PATH=$PATH:/usr/sbin command -v chroot)" "--userspec=$gw_owner"
        "--groups=${gw_owner#*:}" / env "HOME=$gw_scratch/work" USER=nobody LOGNAME=nobody)
}

gw_contain() {
    local bind
    command -v "$gw_apptainer" >/dev/null ||
        gw_fail "this node has no $gw_apptainer; set apptainer, or load it in setup"
    [[ $gw_scratch != *[:,]* ]] || gw_fail "with an image, scratch_dir must hold no : or ,"
    # A cluster's modules often bind the home folders through these.
    unset {APPTAINER,SINGULARITY}_{BIND,BINDPATH,MOUNT,HOME} \
        "${!APPTAINERENV_@}" "${!SINGULARITYENV_@}"
    seen_as=/glideway
    prefix+=("$gw_apptainer" exec --containall --no-mount "hostfs,cwd"
        --workdir "$gw_scratch/work" --pwd /
        --bind "$gw_scratch/given:$seen_as/given:ro"
        --bind "$gw_scratch/work:$seen_as/work" --bind "$gw_scratch/result:$seen_as/result")
    for bind in "${gw_binds[@]}"; do prefix+=(--bind "$bind"); done
    ((gw_gpus == 0)) || prefix+=(--nv)
    prefix+=("$gw_image")
}
