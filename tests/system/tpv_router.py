"""Runs in TPV's own environment, as a Galaxy job handler would: it routes one job for each line.

A line holds a TPV configuration's path, a tool's id and the input datasets. The answer holds the
destination, the whole order, and the rank function's warnings.
"""

import json
import logging
import sys
from logging.handlers import BufferingHandler

from tpv.commands.test import mock_galaxy
from tpv.core.explain import ExplainCollector, ExplainPhase
from tpv.rules import gateway


def route(config, tool_id, datasets):
    job, steps = mock_galaxy.Job(), ExplainCollector()
    for store, size in datasets:
        dataset = mock_galaxy.Dataset("input.txt", size, store)
        job.add_input_dataset(mock_galaxy.DatasetAssociation("input", dataset))
    destination = gateway.load_destination_mapper(config).map_to_destination(
        None, mock_galaxy.Tool(tool_id), None, job, explain_collector=steps
    )
    ranking = [step for step in steps.steps if step.phase == ExplainPhase.DESTINATION_RANKING]
    return {"destination": destination.id, "order": [step.message.split()[1] for step in ranking]}


if __name__ == "__main__":
    logging.getLogger("tpv").setLevel(logging.WARNING)
    warnings = BufferingHandler(capacity=100)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("glideway_tpv").addHandler(warnings)
    for line in sys.stdin:
        answer = route(**json.loads(line))
        answer["warnings"] = [record.getMessage() for record in warnings.buffer]
        warnings.flush()
        print(json.dumps(answer), flush=True)
