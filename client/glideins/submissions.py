"""Builds a `Launch`: a new tag, and the job script for it."""

from glideway.client.glidein_settings import Kind
from glideway.client.glideins.hooks import calling
from glideway.client.glideins.logs import log_folder
from glideway.client.glideins.pool import mark_of
from glideway.client.glideins.worker import job_script
from glideway.client.schedulers.base import Scheduler
from glideway.client.schedulers.launch import Launch
from glideway.common.allocation.tags import new_tag
from glideway.common.messages.glideins import Shape


def new_launch(scheduler: Scheduler, name: str, kind: Kind, shape: Shape, count: int) -> Launch:
    """One submission of the kind `name`. `kind` is from its fit."""
    client = scheduler.settings
    assert client.glideins
    tag, folder = new_tag(client.required_site(), name, mark_of(client) or ""), log_folder(client)
    with calling("retire_test"):
        test = scheduler.retire_test(tag, kind, folder)
    body, inputs = job_script.render(
        client,
        name,
        shape,
        tag,
        shares_files=scheduler.shares_files,
        asked_to_retire=test or "false",
    )
    queue = client.glideins.queue_of(name)
    return Launch(tag, kind, queue, shape, count, body, folder, inputs, can_retire=bool(test))
