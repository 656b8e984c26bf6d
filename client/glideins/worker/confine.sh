# shellcheck shell=bash disable=SC2154,SC2034  # it shares the gw_ variables with job.sh
# Starts worker.sh with no more rights than it needs: never as root, and inside the image if one is
# set. The scratch folder holds:
#   given/   what the worker reads: its script, its settings, the token, HTCondor, the health
#            checks' attributes, and the flags `retire` and `unhealthy`
#   work/    what the worker and the pool's jobs write
#   owner    who uses the folder, for leftovers.sh
#   result   the worker's outcome, for job.sh
# A pool job could put a link to any file in work/. So this script and job.sh, which may have more
# rights than the job, must never open a file there.

gw_run_worker() {
    local prefix=() seen_as=$gw_scratch
    gw_hand_over || gw_fail "cannot write in $gw_scratch; set scratch_dir"
    [[ -z $gw_tarball ]] || gw_unpack
    ((EUID)) || gw_drop_root
    [[ -z $gw_image ]] || gw_contain
    gw_start_rechecking
    gw_run --foreground "$gw_walltime" "${prefix[@]}" bash "$seen_as/given/worker.sh" "$seen_as" ||
        return
    [[ ! -e $gw_scratch/given/unhealthy ]] || gw_fail "$(<"$gw_scratch/given/unhealthy")"
}

# Writes worker.sh and its settings into given/.
gw_hand_over() {
    local name
    gw_worker_script >"$gw_scratch/given/worker.sh" && : >"$gw_scratch/result" || return
    {
        declare -p gw_began gw_tag gw_cpus gw_gpus gw_lifetime gw_idle_exit gw_join_timeout \
            gw_accepts_for gw_cvmfs gw_cvmfs_interval gw_health_timeout \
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

# Adds a command to `prefix` that runs the worker as the user nobody.
gw_drop_root() {
    local owner
    owner=$(id -u nobody):$(id -g nobody)
    chgrp -hR "${owner#*:}" "$gw_scratch" && chmod -R g+rX,g-w "$gw_scratch" &&
        chown "$owner" "$gw_scratch"/{work,result} ||
        echo "glideway: cannot give the user nobody access to $gw_scratch"
    gw_token_seen=''
    gw_copy_token
    prefix=("$(PATH=$PATH:/usr/sbin command -v chroot)" "--userspec=$owner"
        "--groups=${owner#*:}" / env "HOME=$gw_scratch/work" USER=nobody LOGNAME=nobody)
}

# Adds a command to `prefix` that runs the worker in the image, with the scratch folder and
# image_binds mounted.
gw_contain() {
    local bind
    command -v "$gw_apptainer" >/dev/null ||
        gw_fail "this node has no $gw_apptainer; set apptainer, or load it in setup"
    [[ $gw_scratch != *[:,]* ]] || gw_fail "with an image, scratch_dir must not contain a colon or a comma"
    # A cluster's modules often set these to mount the home folders, which pool jobs must not see.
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
