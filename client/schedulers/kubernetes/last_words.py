"""Makes the log that is saved of an ended pod, from the kubelet's answer and the pod's status."""

from glideway.client.schedulers.kubernetes.parse import Pod

_ENDING = "\nglideway-ending "  # see worker/job.sh


def saved_log(pod: Pod, fetched: str) -> str:
    """Returns the `fetched` log, and what only the status tells.

    The kubelet deletes the log of a pod that it evicts, but the status may keep the last 2 KB.
    The status also says why a container could not be started, and why the kubelet ended the pod.
    """
    text = fetched
    for state in pod.container_states:
        if state.message.strip().rpartition("\n")[2] not in fetched:
            text += f"\n{state.message}"
    if why := " ".join(pod.status.message.split()):
        # A failure is reported with the log up to its ending line, so the cause goes before that.
        place = text.rfind(_ENDING) if _ENDING in text else len(text)
        text = f"{text[:place]}\nglideway: Kubernetes says: {why}{text[place:]}"
    reasons = filter(None, [pod.status.reason, *(state.reason for state in pod.container_states)])
    return f"{text}\nglideway: the pod ended as {', '.join([pod.status.phase, *reasons])}\n"
