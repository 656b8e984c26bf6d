"""How a running glidein learns from its job ad that it is to retire.

A job can read its ad only by Chirp, and the cookie that allows this also allows changing the ad,
from which the charge and the caps are read. Pool jobs run as the same user. So before any has
started, one process takes the cookie, and its file is emptied. That process runs from a copy of
bash that cannot be read, since Linux then lets no other look into its memory.
"""

import shlex

from glideway.client.schedulers.htcondor.messages import RETIRE_ATTRIBUTE

# Creates the file $1 once the attribute is true. It looks at once, and then in the background.
_WATCHER = rf"""
read -r host port cookie
asked() {{
    {{
        echo "cookie $cookie" >&0 && read -rt 10 && echo "get_job_attr {RETIRE_ATTRIBUTE}" >&0 &&
            read -rt 10 && [[ $REPLY == 4 ]] && read -rt 10 -N 4 && [[ $REPLY == true ]]
    }} <>"/dev/tcp/$host/$port" && : >"$1"
}}
asked "$1" && exit
while sleep 5 && [[ -d ${{1%/*}} ]] && ! asked "$1"; do :; done </dev/null &
"""

RETIRE_TEST = f"""
local chirp=$_CONDOR_CHIRP_CONFIG watcher=$_CONDOR_SCRATCH_DIR/glideway-watcher
if [[ -s $chirp ]]; then
    cp "$BASH" "$watcher" && chmod 100 "$watcher" &&
        "$watcher" -pc {shlex.quote(_WATCHER)} - "$watcher.retire" <"$chirp"
    : >"$chirp"
fi
[[ -e $watcher.retire ]]"""
